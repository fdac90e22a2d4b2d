#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/epilogue/evaluate.h"
#include "daemon/epilogue/parse.h"

static const char *const names[] = {"bias", "scale"};
static struct program program;
static struct error error;

static bool parse(const char *expression) {
    program = (struct program){0};
    struct epilogue_spec spec = {expression, .vector_names = names, .vector_count = COUNT_OF(names)};
    return parse_expression(&spec, &program, &error);
}

/* At column 1, where bias is 10 and scale is 100. */
static float value_of(const char *expression, float x) {
    static const float vectors[] = {0, 0, 10, 100};
    if (!parse(expression))
        fail_msg("%s", error.message);
    evaluate_program(&program, evaluate_widest_isa(), (struct evaluate_range){vectors, 1, 1, &x});
    return x;
}

static void test_values_follow_c(void **state) {
    (void)state;
    static const struct {
        const char *expression;
        float expected;
    } cases[] = {
        {"x * scale + bias - n", 309},
        {"x - 1 - 1", 1},
        {"24 / x / 2", 4},
        {"-x * -(1 + 1)", 6},
        {"-7 % x", -1},
        {"1 + 2 < x", 0},
        {"(x <= 3) + 2 * (x >= 4) + 4 * (x > 2)", 5},
        {"1 || 0 && 0", 1},
        {"-2 && .5", 1},
        {"!x + !!x", 1},
        {"0 ? 1 : 0 ? 2 : 3", 3},
        {"1 ? 0 ? 1 : 2 : 3", 2},
        {"\t1.5e1f +\n+5E-1", 15.5F},
        {"nan != nan", 1},
        {"nan == nan", 0},
        {"nan ? 1 : 2", 1},
        {"1 ? x : nan", 3},
        {"-inf", -INFINITY},
        {"min(nan, 1)", NAN},
        {"min(1, nan)", NAN},
        {"max(nan, 1)", NAN},
        {"max(1, nan)", NAN},
        {"relu(nan)", NAN},
        {"clamp(x, 4, 9)", 4},
        {"clamp(x, 0, 2)", 2},
        {"floor(-x / 2)", -2},
        {"exp(-inf)", 0},
        {"exp(inf)", INFINITY},
        {"exp(nan)", NAN},
        {"log(0)", -INFINITY},
        {"log(-1)", NAN},
        {"log(inf)", INFINITY},
        {"log(nan)", NAN},
        {"log(1)", 0},
        {"tanh(-inf)", -1},
        {"tanh(nan)", NAN},
        {"erf(inf)", 1},
        {"erf(nan)", NAN},
        {"sigmoid(-inf)", 0},
        {"gelu(inf)", INFINITY},
        {"gelu_tanh(-1e30)", 0},
        {"rsqrt(0)", INFINITY},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        float value = value_of(cases[i].expression, 3);
        if (value != cases[i].expected && !(isnan(value) && isnan(cases[i].expected)))
            fail_msg("%s gave %g, not %g", cases[i].expression, value, cases[i].expected);
    }
}

static void test_mistakes_have_a_column(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "column 1: expected a number, a name or \"(\", but the expression ends"},
        {"gelu(x + bais)", "column 10: unknown name \"bais\"; there are x, n, bias, scale"},
        {"x + gleu(x)", "column 5: unknown function \"gleu\"; there are abs, clamp"},
        {"relu", "column 1: relu is a function"},
        {"1 + min(x)", "column 5: min takes 2 arguments, got 1"},
        {"abs(1, 2, 3, 4)", "column 1: abs takes 1 argument, got 4"},
        {"(x", "column 3: expected \")\""},
        {"x)", "column 2: expected an operator, got \")\""},
        {"x ? 1", "column 6: expected \":\""},
        {"2x", "column 1: \"2x\" is not a number"},
        {"1e39", "column 1: 1e39 is too large for fp32"},
        {"0 < x < 1", "column 7: comparisons do not chain"},
        {"x ** 2", "column 3: expected an operator, got \"**\"; write a power"},
        {"x + bias[n]", "column 9: expected an operator, got \"[\"; a vector's name"},
        {"x \u2212 1", "column 3: expected an operator, got \"\u2212\""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_false(parse(cases[i][0]));
        if (!strstr(error.message, cases[i][1]))
            fail_msg("wanted %s, got %s", cases[i][1], error.message);
    }
}

/* `count` times `before`, then `middle`, then `count` times `after`. */
static const char *repeated(const char *before, const char *middle, const char *after, int count) {
    static char text[2 * EPILOGUE_EXPRESSION_BYTES_MAX];
    char *end = text;
    for (int i = 0; i < count; i++)
        end = stpcpy(end, before);
    end = stpcpy(end, middle);
    for (int i = 0; i < count; i++)
        end = stpcpy(end, after);
    return text;
}

static void test_the_caret_is_under_the_mistake(void **state) {
    (void)state;
    for (int terms = 0; terms < 60; terms++) {
        assert_false(parse(repeated("x\t+", "$", "+x", terms)));
        const char *shown = strchr(error.message, '\n') + 1;
        const char *caret_line = strchr(shown, '\n') + 1;
        assert_int_equal(strchr(shown, '$') - shown, strchr(caret_line, '^') - caret_line);
    }
}

static void assert_refused(const char *expression, const char *why) {
    assert_false(parse(expression));
    assert_non_null(strstr(error.message, why));
}

static void test_limits(void **state) {
    (void)state;
    assert_true(value_of(repeated("(1+", "x", ")", PARSE_DEPTH_MAX), 1) == PARSE_DEPTH_MAX + 1);
    assert_refused(repeated("(", "x", ")", PARSE_DEPTH_MAX + 1), "nested more than 64 deep");
    assert_refused(repeated("-", "x", "", 10000), "nested more than 64 deep");
    assert_true(value_of(repeated("1+", "-x", "", PROGRAM_STEPS_MAX / 2 - 1), 3) == 1020);
    assert_refused(repeated("1+", "x", "", PROGRAM_STEPS_MAX / 2), "2048 operations");
    assert_refused(repeated("1<1+1*(", "x", ")", 50), "128 values");
    assert_true(parse(repeated(" ", "x", "", EPILOGUE_EXPRESSION_BYTES_MAX - 1)));
    assert_refused(repeated(" ", "x", "", EPILOGUE_EXPRESSION_BYTES_MAX), "16384 bytes");
}

static void test_vectors_need_names_of_their_own(void **state) {
    (void)state;
    static const char *const bad[] = {"x", "inf", "a.b", "2b", "", " b"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        struct epilogue *epilogue = NULL;
        struct epilogue_spec spec = {"x", .vector_names = &bad[i], .vector_count = 1};
        assert_false(epilogue_create(&spec, &epilogue, &error));
        assert_non_null(strstr(error.message, "vector"));
    }
}

enum { SAMPLES = 1 << 16 };

/* Evenly through every sign and exponent. */
static void fill_samples(float *x) {
    for (uint32_t i = 0; i < SAMPLES; i++) {
        uint32_t bits = i * 65537;
        memcpy(&x[i], &bits, sizeof bits);
    }
}

static void test_functions_are_within_four_ulp(void **state) {
    (void)state;
    static const struct {
        const char *expression;
        double (*exact)(double);
    } cases[] = {{"exp(x)", exp}, {"log(x)", log}, {"tanh(x)", tanh}, {"erf(x)", erf}};
    static float x[SAMPLES];
    static float y[SAMPLES];
    fill_samples(x);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_true(parse(cases[i].expression));
        memcpy(y, x, sizeof y);
        evaluate_program(&program, evaluate_widest_isa(), (struct evaluate_range){NULL, 0, SAMPLES, y});
        for (int j = 0; j < SAMPLES; j++) {
            double exact = cases[i].exact(x[j]);
            double ulp = ldexp(FLT_EPSILON, ilogb(fmin(FLT_MAX, fmax(fabs(exact), FLT_MIN))));
            if (isnan(exact) ? !isnan(y[j]) : y[j] != (float)exact && !(fabs(y[j] - exact) <= 4 * ulp))
                fail_msg("%s at %a gave %a, not %a", cases[i].expression, x[j], y[j], exact);
        }
    }
}

static void check_same_bits(enum evaluate_isa isa) {
    static float vectors[2 * SAMPLES];
    static float whole[SAMPLES];
    static float pieces[SAMPLES];
    if (isa > evaluate_widest_isa())
        skip();
    for (int i = 0; i < 2 * SAMPLES; i++)
        vectors[i] = (float)(i % 1009) / 128 - 4;
    fill_samples(whole);
    fill_samples(pieces);
    assert_true(
        parse("gelu(tanh(x) * scale + bias) + erf(bias) * exp(scale) - log(n + 1) / sqrt(n % 7 + 1)"));
    evaluate_program(&program, EVALUATE_PORTABLE, (struct evaluate_range){vectors, 0, SAMPLES, whole});
    for (uint32_t first = 0, count = 1; first < SAMPLES; first += count++) {
        count = count < SAMPLES - first ? count : SAMPLES - first;
        evaluate_program(&program, isa, (struct evaluate_range){vectors, first, count, pieces + first});
    }
    for (int i = 0; i < SAMPLES; i++) {
        if (whole[i] != pieces[i] && !(isnan(whole[i]) && isnan(pieces[i])))
            fail_msg("column %d: %a, but %a in pieces", i, whole[i], pieces[i]);
    }
}

static void test_same_bits_portable(void **state) {
    (void)state;
    check_same_bits(EVALUATE_PORTABLE);
}

static void test_same_bits_avx2(void **state) {
    (void)state;
    check_same_bits(EVALUATE_AVX2);
}

static void test_same_bits_avx512(void **state) {
    (void)state;
    check_same_bits(EVALUATE_AVX512);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_values_follow_c),
        cmocka_unit_test(test_mistakes_have_a_column),
        cmocka_unit_test(test_the_caret_is_under_the_mistake),
        cmocka_unit_test(test_limits),
        cmocka_unit_test(test_vectors_need_names_of_their_own),
        cmocka_unit_test(test_functions_are_within_four_ulp),
        cmocka_unit_test(test_same_bits_portable),
        cmocka_unit_test(test_same_bits_avx2),
        cmocka_unit_test(test_same_bits_avx512),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
