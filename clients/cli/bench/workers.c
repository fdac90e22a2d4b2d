#include "clients/cli/bench/workers.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdalign.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WAIT_MS = 200, CACHE_LINE_BYTES = 64 };

struct shared_state {
    atomic_bool stop;
    atomic_bool failed; /* whoever sets it writes `failure` */
    struct failure failure;
    alignas(CACHE_LINE_BYTES) struct measurements measurements[];
};

static atomic_bool *stop_on_interrupt;

static void on_interrupt(int signal_number) {
    (void)signal_number;
    atomic_store(stop_on_interrupt, true);
}

static bool take_steps(struct cli *cli, struct traffic *traffic, int socket) {
    struct step step;
    while (recv(socket, &step, sizeof step, MSG_WAITALL) == sizeof step) {
        if (!(step.start_ns == 0 ? traffic_prepare(cli, traffic, step.run)
                                 : traffic_run(cli, traffic, step.start_ns)))
            return false;
        (void)send(socket, "", 1, MSG_NOSIGNAL);
    }
    return true;
}

static void run_worker(struct cli *cli, struct workers *workers, const struct settings *settings,
                       struct oracle *oracles, int socket) {
    (void)signal(SIGINT, SIG_IGN);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (size_t i = 0; i < workers->count; i++)
        close(workers->sockets[i]);
    struct shared_state *shared = workers->shared;
    struct traffic traffic = {
        .client = workers->count, .stop = &shared->stop, .measured = &shared->measurements[workers->count]};
    bool ok = cli_connect(cli, settings_client_options(settings)) &&
              slots_open(cli, &traffic.slots, settings, oracles) && take_steps(cli, &traffic, socket);
    if (!ok && !atomic_exchange(&shared->failed, true)) {
        shared->failure = cli->failure;
        atomic_store(&shared->stop, true);
    }
    mmd_close(cli->client);
    slots_close(&traffic.slots);
}

static bool fail_to_start(struct cli *cli, const struct workers *workers) {
    return cli_fail(cli, FAILURE_SYSTEM, "cannot start client %zu: %s; lower --clients", workers->count + 1,
                    strerror(errno));
}

static bool add_worker(struct cli *cli, struct workers *workers, const struct settings *settings,
                       struct oracle *oracles) {
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0)
        return fail_to_start(cli, workers);
    pid_t pid = fork();
    if (pid == 0) {
        close(pair[0]);
        run_worker(cli, workers, settings, oracles, pair[1]);
        _exit(0);
    }
    if (pid < 0) {
        fail_to_start(cli, workers);
        close(pair[0]);
    } else {
        workers->pids[workers->count] = pid;
        workers->sockets[workers->count++] = pair[0];
    }
    close(pair[1]);
    return pid > 0;
}

static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

bool workers_open(struct cli *cli, struct workers *workers, const struct settings *settings,
                  struct oracle *oracles) {
    workers->shared_bytes =
        sizeof(struct shared_state) + (size_t)settings->clients * sizeof(struct measurements);
    void *shared =
        mmap(NULL, workers->shared_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        return fail_to_start(cli, workers);
    workers->shared = shared;
    stop_on_interrupt = &workers->shared->stop;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESETHAND | SA_RESTART},
              NULL);
    raise_descriptor_limit();
    while (workers->count < (size_t)settings->clients)
        if (!add_worker(cli, workers, settings, oracles))
            return false;
    return true;
}

void workers_close(struct workers *workers) {
    if (workers->shared == NULL)
        return;
    (void)signal(SIGINT, SIG_DFL);
    for (size_t i = 0; i < workers->count; i++) {
        close(workers->sockets[i]);
        if (workers->finished < workers->count) /* it may be waiting for a daemon that never answers */
            kill(workers->pids[i], SIGKILL);
    }
    for (size_t i = 0; i < workers->count; i++)
        waitpid(workers->pids[i], NULL, 0);
    munmap(workers->shared, workers->shared_bytes);
}

/* A client that is gone shows in workers_wait. */
void workers_start(struct workers *workers, struct step step) {
    workers->finished = 0;
    for (size_t i = 0; i < workers->count; i++)
        (void)send(workers->sockets[i], &step, sizeof step, MSG_NOSIGNAL);
}

/* The first client to fail has written its failure by the time that it sets `stop`. */
static bool take_failure(struct cli *cli, const struct workers *workers) {
    if (!atomic_load(&workers->shared->failed))
        return cli_fail(cli, FAILURE_SYSTEM, "client process %d was killed",
                        (int)workers->pids[workers->finished]);
    for (int waited_ms = 0; !atomic_load(&workers->shared->stop) && waited_ms < 10 * WAIT_MS; waited_ms++)
        poll(NULL, 0, 1);
    cli->failure = workers->shared->failure;
    return false;
}

bool workers_wait(struct cli *cli, struct workers *workers, bool *done) {
    while (workers->finished < workers->count) {
        struct pollfd answer = {.fd = workers->sockets[workers->finished], .events = POLLIN};
        if (poll(&answer, 1, WAIT_MS) <= 0)
            break;
        char byte = 0;
        if (recv(answer.fd, &byte, 1, 0) != 1)
            return take_failure(cli, workers);
        workers->finished++;
    }
    *done = workers->finished == workers->count;
    return true;
}

const struct measurements *workers_measurements(const struct workers *workers, size_t client) {
    return &workers->shared->measurements[client];
}

bool workers_stopped(const struct workers *workers) {
    return atomic_load(&workers->shared->stop);
}
