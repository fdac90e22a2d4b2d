#include "daemon/backend/cuda/plan.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/backend/cuda/sizing.h"
#include "proto/clock.h"

enum {
    PLAN_TIME_MS = 900,            /* no timing starts after this, which keeps a plan under a second */
    PLANNED_BYTES_MAX = 256 << 20, /* a matrix beyond either of these is tall */
    PLANNED_COLUMNS_MAX = 1 << 16,
    TINY_VALUES = 1 << 18, /* a smaller shape takes about as long as a launch, whoever multiplies it, */
    TINY_STRIDE = 6,       /* so only a few heights are tried, and only with our own kernels */
    UNSLICED_STEPS = 3,
};

/* cuBLASLt is chosen, and a batch padded to a greater height, only for a clear gain: the time of some of its
 * algorithms depends on which SMs their blocks happen to get. */
static const float clear_gain = 0.98F;

struct timed_method {
    struct method method;
    float time_us;
};

/* Serves the batches that are taller than the step before, up to `rows`. */
struct step {
    uint32_t rows;
    struct timed_method own, fastest;
    struct cublas_call *call;
};

struct plan {
    struct padded_shape shape;
    bool is_unsliced; /* made for a benchmark, and so with no deadline */
    unsigned references;
    struct plan *next;
    size_t step_count;
    struct step steps[];
};

struct planning {
    struct plan *plan;
    struct tuner tuner;
    uint64_t deadline_ns;
    const struct method *method; /* being timed */
    uint32_t rows;
};

struct padded_shape plan_shape(const struct gpu *gpu, uint32_t n, uint32_t k, enum dtype dtype) {
    struct padded_shape shape = {.columns = round_up(n, COLUMN_ALIGNMENT),
                                 .row_bytes = row_bytes_of(k, value_type_of(dtype)),
                                 .dtype = dtype};
    uint32_t most = MIN(PLANNED_BYTES_MAX / shape.row_bytes, PLANNED_COLUMNS_MAX);
    uint32_t wave = 128 * (uint32_t)gpu->properties.multiProcessorCount;
    if (shape.columns > most)
        shape.columns = most - most % (most >= wave ? wave : COLUMN_ALIGNMENT);
    return shape;
}

static uint32_t height_after(uint32_t rows) {
    return rows + (rows < 32 ? 8 : rows < 64 ? 16 : rows < 192 ? 32 : 64);
}

static cudaError_t run_candidate(void *context, int call, cudaStream_t stream) {
    (void)call;
    const struct planning *planning = context;
    struct product product = tuner_product(&planning->tuner, planning->rows);
    return method_launch(planning->tuner.gpu, planning->method, &product, stream);
}

static bool time_candidate(struct planning *planning, float *time_us, struct error *error) {
    struct tuner *tuner = &planning->tuner;
    if (tuner->rests)
        return tuner_time(tuner, run_candidate, planning, tuner_long_run(tuner, planning->rows), 3, time_us,
                          error);
    bool is_brief =
        (uint64_t)MAX(planning->rows, 256) * tuner->shape.columns * shape_k(tuner->shape) <= 1ULL << 33;
    return tuner_time(tuner, run_candidate, planning, is_brief ? 8 : 2, 2, time_us, error);
}

/* Replaces `best` if the method has the reference's bits and is faster. One that cannot run is passed over.
 */
static bool consider(struct planning *planning, const struct method *method, uint32_t rows,
                     struct timed_method *best, struct error *error) {
    if (clock_now_ns() > planning->deadline_ns)
        return true;
    bool same = false;
    float time_us = INFINITY;
    planning->method = method;
    planning->rows = rows;
    const struct padded_shape *shape = &planning->plan->shape;
    if (!tuner_check(&planning->tuner, method, rows, &same, error) ||
        (same && !time_candidate(planning, &time_us, error))) {
        gpu_note(planning->tuner.gpu, "%s", error->message);
        return error->status != STATUS_DEVICE_FAILED;
    }

    char name[METHOD_NAME_BYTES];
    if (same)
        gpu_note(planning->tuner.gpu, "plan %ux%u, %u rows: %s takes %.2f us", shape->columns,
                 shape_k(*shape), rows, method_name(method, name), time_us);
    else
        gpu_note(planning->tuner.gpu, "plan %ux%u, %u rows: %s is not admitted", shape->columns,
                 shape_k(*shape), rows, method_name(method, name));
    if (time_us < best->time_us)
        *best = (struct timed_method){*method, time_us};
    return true;
}

static bool try_own(struct planning *planning, struct step *step, struct error *error) {
    const struct tuner *tuner = &planning->tuner;
    struct method methods[METHODS_MAX];
    size_t count = method_candidates(tuner->gpu, tuner->kernels, step->rows, tuner->shape.columns, methods);
    /* The tile kernel is the slowest to try and the least likely to win, so it is timed only if no other is.
     */
    while (count-- > 0)
        if ((count > 0 || isinf(step->own.time_us)) &&
            !consider(planning, &methods[count], step->rows, &step->own, error))
            return false;
    return true;
}

static bool suits_cublas(const struct plan *plan, const struct step *step) {
    return plan->is_unsliced || sizing_stages_whole(plan->shape, step->rows);
}

static bool has_cublas_steps(const struct plan *plan) {
    for (size_t i = 0; i < plan->step_count; i++)
        if (suits_cublas(plan, &plan->steps[i]))
            return true;
    return false;
}

/* Our own is timed again beside cuBLASLt, because the card's clock falls as it gets hot. */
static bool try_cublas(struct planning *planning, cublasLtHandle_t cublas, struct step *step,
                       struct error *error) {
    const struct padded_shape *shape = &planning->plan->shape;
    if (clock_now_ns() > planning->deadline_ns || !suits_cublas(planning->plan, step))
        return true;
    step->call = cublas_call_create(cublas, (struct cublas_shape){.rows = step->rows,
                                                                  .columns = shape->columns,
                                                                  .pitch = shape_k(*shape),
                                                                  .dtype = shape->dtype,
                                                                  .workspace_bytes = LT_WORKSPACE_BYTES});
    for (int i = 0; step->call != NULL && i < step->call->count; i++)
        if (!cublas_splits_k(step->call, i) &&
            !consider(planning, &(struct method){.cublas = step->call, .algorithm = i}, step->rows,
                      &step->fastest, error))
            return false;
    struct timed_method again = {.time_us = INFINITY};
    if (!consider(planning, &step->own.method, step->rows, &again, error))
        return false;
    if (!isinf(again.time_us))
        step->own = again;
    return true;
}

/* Our kernels serve the heights that were not reached. */
static void settle(struct plan *plan) {
    struct step *last = plan->steps + plan->step_count - 1;
    for (struct step *step = plan->steps; step <= last; step++) {
        if (step > plan->steps && isinf(step->own.time_us))
            step->own.method = step[-1].own.method;
        if (step->fastest.time_us >= clear_gain * step->own.time_us)
            step->fastest = step->own;
    }
    for (struct step *step = last; step > plan->steps; step--)
        if (step->fastest.method.cublas != NULL &&
            step->fastest.time_us < clear_gain * step[-1].fastest.time_us)
            step[-1].fastest = step->fastest;
}

static bool time_candidates(struct planner *planner, struct planning *planning, struct error *error) {
    struct plan *plan = planning->plan;
    bool same = false;
    if (!tuner_check(&planning->tuner, &(struct method){0}, plan->steps->rows, &same, error))
        return false;
    if (!same)
        return error_set(error, STATUS_DEVICE_FAILED, "the GPU gave two different results for one product");
    bool is_tiny = (uint64_t)plan->shape.columns * shape_k(plan->shape) < TINY_VALUES;
    for (size_t i = 0; i < plan->step_count; i += is_tiny ? TINY_STRIDE : 1)
        if (!try_own(planning, &plan->steps[i], error))
            return false;

    if (is_tiny || !has_cublas_steps(plan))
        return true;
    if (planner->cublas == NULL && cublasLtCreate(&planner->cublas) != CUBLAS_STATUS_SUCCESS) {
        planner->cublas = NULL;
        gpu_note(planner->gpu, "cuBLASLt did not start, so the plan has only our own kernels");
        return true;
    }
    /* It matters most for many rows, so they come first. */
    for (size_t i = plan->step_count; i-- > 0;)
        if (!try_cublas(planning, planner->cublas, &plan->steps[i], error))
            return false;
    return true;
}

static bool fill_plan(struct planner *planner, struct plan *plan, struct error *error) {
    if (plan->shape.dtype == DTYPE_F32)
        return true; /* only the tile kernels have its order */
    uint64_t began_ns = clock_now_ns();
    struct planning planning = {
        .plan = plan, .deadline_ns = plan->is_unsliced ? UINT64_MAX : began_ns + PLAN_TIME_MS * 1000000ULL};
    bool made = tuner_open(&planning.tuner, planner->gpu, planner->kernels, plan->shape,
                           plan->steps[plan->step_count - 1].rows, error);
    planning.tuner.rests = plan->is_unsliced;
    made = made && time_candidates(planner, &planning, error);
    tuner_close(&planning.tuner);
    settle(plan);
    gpu_note(planner->gpu, "plan %ux%u took %.0f ms", plan->shape.columns, shape_k(plan->shape),
             (double)(clock_now_ns() - began_ns) / 1e6);
    if (!made && error->status == STATUS_OVERLOADED) {
        gpu_note(planner->gpu, "%s; the tile kernel serves what was not timed", error->message);
        return true;
    }
    return made;
}

/* A plan in which nothing has been timed. */
static struct plan *blank_plan(struct padded_shape shape, uint32_t lowest, uint32_t tallest,
                               bool is_unsliced) {
    size_t count = 1;
    for (uint32_t rows = lowest; rows < tallest; rows = height_after(rows))
        count++;
    struct plan *plan = malloc(sizeof *plan + count * sizeof *plan->steps);
    if (plan == NULL)
        return NULL;
    *plan = (struct plan){.shape = shape, .is_unsliced = is_unsliced, .references = 1, .step_count = count};
    for (uint32_t i = 0, rows = lowest; i < count; i++, rows = height_after(rows))
        plan->steps[i] = (struct step){.rows = rows, .own.time_us = INFINITY, .fastest.time_us = INFINITY};
    return plan;
}

static bool adopt(struct planner *planner, struct plan *blank, struct plan **plan, struct error *error) {
    if (blank == NULL)
        return error_set(error, STATUS_OVERLOADED, "out of memory for a plan");
    blank->next = planner->plans;
    planner->plans = blank;
    if (!fill_plan(planner, blank, error)) {
        planner_put(planner, blank);
        return false;
    }
    *plan = blank;
    return true;
}

bool planner_get(struct planner *planner, struct padded_shape shape, struct plan **plan,
                 struct error *error) {
    for (struct plan *known = planner->plans; known != NULL; known = known->next) {
        if (known->shape.columns == shape.columns && known->shape.row_bytes == shape.row_bytes &&
            known->shape.dtype == shape.dtype && !known->is_unsliced) {
            known->references++;
            *plan = known;
            return true;
        }
    }
    return adopt(planner, blank_plan(shape, height_after(0), sizing_rows_max(shape), false), plan, error);
}

bool planner_get_unsliced(struct planner *planner, struct padded_shape shape, uint32_t rows,
                          struct plan **plan, struct error *error) {
    uint32_t lowest = height_after(0);
    while (lowest < rows)
        lowest = height_after(lowest);
    uint32_t tallest = lowest;
    for (int i = 1; i < UNSLICED_STEPS; i++)
        tallest = height_after(tallest);
    return adopt(planner, blank_plan(shape, lowest, tallest, true), plan, error);
}

void planner_put(struct planner *planner, struct plan *plan) {
    if (plan == NULL || --plan->references > 0)
        return;
    struct plan **link = &planner->plans;
    while (*link != plan)
        link = &(*link)->next;
    *link = plan->next;
    for (size_t i = 0; i < plan->step_count; i++)
        cublas_call_free(plan->steps[i].call);
    free(plan);
}

void planner_close(struct planner *planner) {
    if (planner->cublas != NULL)
        (void)cublasLtDestroy(planner->cublas);
}

static const struct step *step_for(const struct plan *plan, uint32_t rows) {
    size_t i = 0;
    while (i + 1 < plan->step_count && plan->steps[i].rows < rows)
        i++;
    return &plan->steps[i];
}

const struct method *plan_own(const struct plan *plan, uint32_t rows) {
    return &step_for(plan, rows)->own.method;
}

const struct method *plan_fastest(const struct plan *plan, uint32_t rows) {
    const struct step *step = step_for(plan, rows);
    return rows <= step->rows ? &step->fastest.method : &step->own.method;
}
