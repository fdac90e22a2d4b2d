#include "daemon/backend/cuda/plan.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "proto/clock.h"

static const uint32_t heights[] = {8,    16,   24,   32,   40,   48,    64,    96,    128,  160,  192,
                                   256,  304,  320,  384,  512,  640,   768,   896,   960,  1024, 1536,
                                   2048, 3072, 4096, 6144, 8192, 10240, 12288, 14336, 16384};
enum { HEIGHTS = COUNT_OF(heights) };

enum {
    PLAN_TIME_MS = 900,          /* no trial starts after this, which keeps a plan under a second */
    PANEL_BYTES_MAX = 256 << 20, /* a matrix beyond either of these is tall */
    PANEL_COLUMNS_MAX = 1 << 16,
    TRIAL_VALUES_MAX = 32 << 20, /* in A, and in the results */
    TINY_VALUES = 1 << 18,       /* a smaller panel takes about as long as a launch, whoever multiplies it, */
    TINY_STRIDE = 6,             /* so only a few heights are tried, and only with our own kernels */
};

struct timed_method {
    struct method method;
    float time_us;
};

struct plan {
    struct panel panel;
    struct timed_method own[HEIGHTS], fastest[HEIGHTS];
    struct library_call *calls[HEIGHTS];
    unsigned references;
    struct plan *next;
};

struct planning {
    struct plan *plan;
    struct trial trial;
    uint64_t deadline_ns;
    const struct method *method; /* being timed */
    uint32_t rows;
};

struct panel panel_of(const struct gpu *gpu, uint32_t n, uint32_t k, enum dtype dtype) {
    struct panel panel = {
        .columns = round_up(n, COLUMN_ALIGNMENT), .pitch = round_up(k, ATOM_K), .dtype = dtype};
    uint32_t most = MIN(PANEL_BYTES_MAX / (2 * panel.pitch), PANEL_COLUMNS_MAX);
    uint32_t wave = 128 * (uint32_t)gpu->properties.multiProcessorCount;
    if (panel.columns > most)
        panel.columns = most - most % (most >= wave ? wave : COLUMN_ALIGNMENT);
    return panel;
}

static cudaError_t run_candidate(void *context, int call, cudaStream_t stream) {
    (void)call;
    const struct planning *planning = context;
    struct product product = trial_product(&planning->trial, planning->rows);
    return method_launch(planning->trial.gpu, planning->method, &product, stream);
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
    const struct panel *panel = &planning->plan->panel;
    bool is_brief = (uint64_t)MAX(rows, 256) * panel->columns * panel->pitch <= 1ULL << 33;
    if (!trial_check(&planning->trial, method, rows, &same, error) ||
        (same &&
         !trial_time(&planning->trial, run_candidate, planning, is_brief ? 8 : 2, 2, &time_us, error))) {
        gpu_note(planning->trial.gpu, "%s", error->message);
        return error->status != STATUS_DEVICE_FAILED;
    }

    char name[METHOD_NAME_BYTES];
    if (same)
        gpu_note(planning->trial.gpu, "plan %ux%u, %u rows: %s takes %.2f us", panel->columns, panel->pitch,
                 rows, method_name(method, name), time_us);
    else
        gpu_note(planning->trial.gpu, "plan %ux%u, %u rows: %s is not admitted", panel->columns, panel->pitch,
                 rows, method_name(method, name));
    if (time_us < best->time_us)
        *best = (struct timed_method){*method, time_us};
    return true;
}

static bool try_own(struct planning *planning, size_t step, struct error *error) {
    const struct trial *trial = &planning->trial;
    struct timed_method *best = &planning->plan->own[step];
    struct method methods[METHODS_MAX];
    size_t count =
        method_candidates(trial->gpu, trial->kernels, heights[step], trial->panel.columns, methods);
    /* The tile kernel is the slowest to try and the least likely to win, so it is timed only if no other is.
     */
    while (count-- > 0)
        if ((count > 0 || isinf(best->time_us)) &&
            !consider(planning, &methods[count], heights[step], best, error))
            return false;
    return true;
}

static bool try_library(struct planning *planning, cublasLtHandle_t library, size_t step,
                        struct error *error) {
    struct plan *plan = planning->plan;
    if (clock_now_ns() > planning->deadline_ns)
        return true;
    struct library_call *call =
        library_call_create(library, (struct library_shape){.rows = heights[step],
                                                            .columns = plan->panel.columns,
                                                            .pitch = plan->panel.pitch,
                                                            .dtype = plan->panel.dtype,
                                                            .workspace_bytes = LIBRARY_WORKSPACE_BYTES});
    plan->calls[step] = call;
    for (int i = 0; call != NULL && i < call->count; i++)
        if (!library_splits_k(call, i) &&
            !consider(planning, &(struct method){.library = call, .algorithm = i}, heights[step],
                      &plan->fastest[step], error))
            return false;
    return true;
}

/* Our kernels serve the heights that were not reached. A batch is padded to a greater height only for a clear
 * gain: what ran before moves the time of some of cuBLASLt's algorithms by more than a close call. */
static void settle(struct plan *plan) {
    for (size_t step = 0; step < HEIGHTS; step++) {
        if (step > 0 && isinf(plan->own[step].time_us))
            plan->own[step].method = plan->own[step - 1].method;
        if (plan->own[step].time_us <= plan->fastest[step].time_us)
            plan->fastest[step] = plan->own[step];
    }
    for (size_t step = HEIGHTS - 1; step > 0; step--)
        if (plan->fastest[step].method.library != NULL &&
            plan->fastest[step].time_us < 0.9F * plan->fastest[step - 1].time_us)
            plan->fastest[step - 1] = plan->fastest[step];
}

static bool run_trials(struct planner *planner, struct planning *planning, size_t steps,
                       struct error *error) {
    const struct panel *panel = &planning->plan->panel;
    bool same = false;
    if (!trial_check(&planning->trial, &(struct method){.kernel = KERNEL_TILE}, heights[0], &same, error))
        return false;
    if (!same)
        return error_set(error, STATUS_DEVICE_FAILED, "the GPU gave two different results for one product");
    bool is_tiny = (uint64_t)panel->columns * panel->pitch < TINY_VALUES;
    for (size_t step = 0; step < steps; step += is_tiny ? TINY_STRIDE : 1)
        if (!try_own(planning, step, error))
            return false;

    if (is_tiny)
        return true;
    if (planner->library == NULL && cublasLtCreate(&planner->library) != CUBLAS_STATUS_SUCCESS) {
        planner->library = NULL;
        gpu_note(planner->gpu, "cuBLASLt did not start, so the plan has only our own kernels");
        return true;
    }
    /* It matters most for many rows, so they come first. */
    for (size_t step = steps; step-- > 0;)
        if (!try_library(planning, planner->library, step, error))
            return false;
    return true;
}

static bool make_plan(struct planner *planner, struct plan *plan, struct error *error) {
    struct planning planning = {.plan = plan, .deadline_ns = clock_now_ns() + PLAN_TIME_MS * 1000000ULL};
    for (size_t step = 0; step < HEIGHTS; step++)
        plan->own[step].time_us = plan->fastest[step].time_us = INFINITY;
    size_t steps = HEIGHTS;
    uint32_t tallest = MIN(TRIAL_VALUES_MAX / MAX(plan->panel.columns, plan->panel.pitch), BACKEND_PASS_ROWS);
    if (planner->unsliced_rows > BACKEND_PASS_ROWS) {
        tallest = planner->unsliced_rows;
        planning.deadline_ns = UINT64_MAX;
    }
    while (heights[steps - 2] >= tallest)
        steps--;

    bool made =
        trial_open(&planning.trial, planner->gpu, planner->kernels, plan->panel, heights[steps - 1], error) &&
        run_trials(planner, &planning, steps, error);
    trial_close(&planning.trial);
    settle(plan);
    if (!made && error->status == STATUS_OVERLOADED) {
        gpu_note(planner->gpu, "%s; the tile kernel serves what was not timed", error->message);
        return true;
    }
    return made;
}

bool planner_get(struct planner *planner, struct panel panel, struct plan **plan, struct error *error) {
    for (struct plan *known = planner->plans; known != NULL; known = known->next) {
        if (known->panel.columns == panel.columns && known->panel.pitch == panel.pitch &&
            known->panel.dtype == panel.dtype) {
            known->references++;
            *plan = known;
            return true;
        }
    }
    struct plan *fresh = calloc(1, sizeof *fresh);
    if (fresh == NULL)
        return error_set(error, STATUS_OVERLOADED, "out of memory for a plan");
    *fresh = (struct plan){.panel = panel, .references = 1, .next = planner->plans};
    planner->plans = fresh;
    if (!make_plan(planner, fresh, error)) {
        planner_put(planner, fresh);
        return false;
    }
    *plan = fresh;
    return true;
}

void planner_put(struct planner *planner, struct plan *plan) {
    if (plan == NULL || --plan->references > 0)
        return;
    struct plan **link = &planner->plans;
    while (*link != plan)
        link = &(*link)->next;
    *link = plan->next;
    for (size_t step = 0; step < HEIGHTS; step++)
        library_call_free(plan->calls[step]);
    free(plan);
}

void planner_close(struct planner *planner) {
    if (planner->library != NULL)
        (void)cublasLtDestroy(planner->library);
}

static size_t step_for(uint32_t rows) {
    size_t step = 0;
    while (step + 1 < HEIGHTS && heights[step] < rows)
        step++;
    return step;
}

const struct method *plan_own(const struct plan *plan, uint32_t rows) {
    return &plan->own[step_for(rows)].method;
}

const struct method *plan_fastest(const struct plan *plan, uint32_t rows) {
    return &plan->fastest[step_for(rows)].method;
}

/* The time for these rows, and the height of the first piece: all of them, or a height that needs no padding.
 */
static float split(const struct plan *plan, uint32_t rows,
                   uint32_t *first_rows) { // NOLINT(misc-no-recursion)
    size_t step = step_for(rows);
    float whole_us = rows <= heights[step] ? plan->fastest[step].time_us : INFINITY;
    *first_rows = rows;
    if (rows <= BACKEND_PASS_ROWS || rows == heights[step])
        return whole_us;
    step -= rows < heights[step];
    uint32_t next_rows = 0;
    float pieces_us = plan->fastest[step].time_us + split(plan, rows - heights[step], &next_rows);
    if (pieces_us < whole_us)
        *first_rows = heights[step];
    return fminf(whole_us, pieces_us);
}

uint32_t plan_first_piece(const struct plan *plan, uint32_t rows) {
    uint32_t first_rows = 0;
    (void)split(plan, rows, &first_rows);
    return first_rows;
}
