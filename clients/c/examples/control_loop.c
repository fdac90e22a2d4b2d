/* A 2 kHz control loop: on each tick, command = B · state. It holds the last command through a missed
 * deadline or a restart of the daemon, and reports once a second until SIGINT or SIGTERM. */
#include <err.h>
#include <matmuld.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <time.h>

enum { TICK_US = 500, DEADLINE_US = 400, SETUP_US = 100000, RECONNECT_TICKS = 100, REPORT_TICKS = 2000 };

struct session {
    mmd_client *client; /* NULL while the daemon is away */
    mmd_buffer *state, *command;
    mmd_request request;
};

static volatile sig_atomic_t stopping;

static void stop(int number) {
    stopping = number;
}

static void session_close(struct session *session) {
    mmd_buffer_free(session->state);
    mmd_buffer_free(session->command);
    mmd_close(session->client);
    *session = (struct session){0};
}

/* Buffers belong to their connection, so a new one needs new buffers. */
static void session_open(struct session *session) {
    mmd_options options = {.size = sizeof options, .timeout_us = SETUP_US};
    mmd_matrix matrix = {.size = sizeof matrix};
    int ready = 0;
    if (mmd_connect(&options, &session->client) || mmd_health(session->client, &ready, NULL) || !ready ||
        mmd_describe(session->client, NULL, &matrix) ||
        mmd_buffer_alloc(session->client, matrix.k * sizeof(float), &session->state) ||
        mmd_buffer_alloc(session->client, matrix.n * sizeof(float), &session->command)) {
        session_close(session);
        return;
    }
    session->request = (mmd_request){.size = sizeof session->request,
                                     .m = 1,
                                     .k = matrix.k,
                                     .dtype = MMD_F32,
                                     .out_dtype = MMD_F32,
                                     .a_buffer = session->state,
                                     .c_buffer = session->command,
                                     .c_bytes = matrix.n * sizeof(float),
                                     .timeout_us = DEADLINE_US};
    puts("connected");
}

/* False if this tick has no fresh command. */
static bool step(struct session *session, long tick, float *command) {
    /* After a missed deadline the buffers are the daemon's until its late answer has been collected. */
    if (mmd_buffer_busy(session->state) && mmd_wait(session->client, NULL, 0) != MMD_IDLE)
        return false;
    float *state = mmd_buffer_data(session->state);
    for (uint64_t i = 0; i < session->request.k; i++)
        state[i] = (float)((tick + (long)i) % 100) / 100; /* read the sensors here */

    mmd_status status = mmd_gemm(session->client, &session->request, NULL, DEADLINE_US);
    if (status == MMD_OK) {
        *command = *(float *)mmd_buffer_data(session->command);
    } else if (!mmd_status_retry(status)) {
        errx(1, "%s", mmd_last_error());
    } else if (status != MMD_PENDING && status != MMD_TIMEOUT) {
        printf("lost the daemon: %s\n", mmd_last_error());
        session_close(session);
    }
    return status == MMD_OK;
}

/* Ticks lie on a fixed grid; those that have passed are skipped, not made up for. */
static void sleep_to_next_tick(void) {
    struct timespec at;
    clock_gettime(CLOCK_MONOTONIC, &at);
    long next_ns = (at.tv_nsec / (TICK_US * 1000) + 1) * (TICK_US * 1000);
    at = (struct timespec){at.tv_sec + next_ns / 1000000000, next_ns % 1000000000};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &at, NULL);
}

int main(void) {
    signal(SIGINT, stop);
    signal(SIGTERM, stop);
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct session session = {0};
    float command = 0;
    long fresh = 0;
    for (long tick = 1; !stopping; tick++) {
        if (session.client == NULL && tick % RECONNECT_TICKS == 1)
            session_open(&session);
        fresh += session.client != NULL && step(&session, tick, &command);
        /* Drive the actuators with `command` here. */
        if (tick % REPORT_TICKS == 0)
            printf("%ld ticks: %ld fresh, %ld held; command %g\n", tick, fresh, tick - fresh, command);
        sleep_to_next_tick();
    }
    session_close(&session);
}
