#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/backend/targets.h"

#define YES TARGETS_SUPPORTED
#define NO TARGETS_UNSUPPORTED
#define ERROR TARGETS_ERROR

static void expect(const char *device, const char *targets, enum targets_verdict wanted) {
    struct error why;
    enum targets_verdict got = targets_judge(device, targets, &why);
    if (got != wanted)
        fail_msg("\"%s\" on \"%s\": wanted verdict %d, got %d: %s", targets, device, wanted, got,
                 why.message);
}

static void machine_code_runs_on_later_minors_of_its_major(void **state) {
    (void)state;
    expect("sm_80", "sm_80", YES);
    expect("sm_89", "sm_86", YES);
    expect("sm_80", "sm_86", NO);
    expect("sm_90", "sm_89", NO);
    expect("sm_103", "sm_100", YES);
    expect("sm_110", "sm_100", NO);
    expect("sm_100", "sm_10", NO);
}

static void ptx_runs_on_every_later_device(void **state) {
    (void)state;
    expect("sm_80", "compute_80", YES);
    expect("sm_120", "compute_80", YES);
    expect("sm_75", "compute_80", NO);
    expect("sm_90", "compute_100", NO);
}

static void suffix_a_runs_on_one_device(void **state) {
    (void)state;
    expect("sm_90", "sm_90a", YES);
    expect("sm_90", "compute_90a", YES);
    expect("sm_103", "sm_100a", NO);
    expect("sm_100", "compute_90a", NO);
}

static void suffix_f_runs_on_its_family(void **state) {
    (void)state;
    expect("sm_100", "sm_100f", YES);
    expect("sm_103", "sm_100f", YES);
    expect("sm_107", "compute_100f", YES);
    expect("sm_107", "sm_103f", YES);
    expect("sm_121", "sm_120f", YES);
    expect("sm_101", "sm_100f", NO);
    expect("sm_100", "sm_103f", NO);
    expect("sm_120", "compute_100f", NO);
    expect("sm_108", "sm_107f", NO);
    expect("sm_111", "sm_110f", NO);
    expect("sm_122", "sm_121f", NO);
}

static void an_unknown_family_matters_only_without_other_support(void **state) {
    (void)state;
    expect("sm_130", "sm_130f", YES);
    expect("sm_131", "sm_130f", ERROR);
    expect("sm_90", "sm_80,sm_130f", ERROR);
    expect("sm_131", "sm_130f,compute_80", YES);
    expect("sm_131", "compute_80,sm_130f", YES);
}

static void one_target_of_a_list_is_enough(void **state) {
    (void)state;
    expect("sm_90", " sm_80;sm_90a, sm_100 ", YES);
    expect("sm_90", "sm_80,sm_100", NO);
    expect("sm_90", "", NO);
    expect("sm_90", " , ", NO);
}

static void malformed_names_are_errors(void **state) {
    (void)state;
    const char *names[] = {"90",      "sm_",    "sm_9",   "compute_9", "sm_090",        "sm_90b",
                           "sm_90af", "sm_-90", "sm_9.0", "lto_90",    "sm_4294967386", "compute_sm_90",
                           "SM_90",   "sm_a"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        expect(names[i], "compute_10", ERROR);
        expect("sm_90", names[i], ERROR);
    }
    expect("", "sm_90", ERROR);
    expect("sm_90a", "sm_90a", ERROR);
    expect("compute_90", "sm_90", ERROR);
    expect("sm_90,sm_80", "sm_90", ERROR);
    expect("sm_90", "sm_90,typo", ERROR);
    expect("sm_9", "", ERROR);
}

static void a_refusal_names_device_targets_and_remedy(void **state) {
    (void)state;
    struct error why;
    assert_int_equal(targets_judge("sm_110", "sm_80,sm_90a", &why), NO);
    assert_non_null(strstr(why.message, "sm_110"));
    assert_non_null(strstr(why.message, "sm_80,sm_90a"));
    assert_non_null(strstr(why.message, "MATMULD_CUDA_TARGETS"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(machine_code_runs_on_later_minors_of_its_major),
        cmocka_unit_test(ptx_runs_on_every_later_device),
        cmocka_unit_test(suffix_a_runs_on_one_device),
        cmocka_unit_test(suffix_f_runs_on_its_family),
        cmocka_unit_test(an_unknown_family_matters_only_without_other_support),
        cmocka_unit_test(one_target_of_a_list_is_enough),
        cmocka_unit_test(malformed_names_are_errors),
        cmocka_unit_test(a_refusal_names_device_targets_and_remedy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
