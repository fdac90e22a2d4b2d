#include "clients/cli/bench/crew.h"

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

struct board {
    atomic_bool stop;
    atomic_bool failed; /* whoever sets it writes `failure` */
    struct failure failure;
    alignas(CACHE_LINE_BYTES) struct tally tallies[];
};

static atomic_bool *stop_on_interrupt;

static void on_interrupt(int signal_number) {
    (void)signal_number;
    atomic_store(stop_on_interrupt, true);
}

static bool obey_orders(struct cli *cli, struct load *load, int socket) {
    struct order order;
    while (recv(socket, &order, sizeof order, MSG_WAITALL) == sizeof order) {
        if (!(order.start_ns == 0 ? load_prepare(cli, load, order.run) : load_run(cli, load, order.start_ns)))
            return false;
        (void)send(socket, "", 1, MSG_NOSIGNAL);
    }
    return true;
}

static void be_client(struct cli *cli, struct crew *crew, const struct settings *settings,
                      struct oracle *oracles, int socket) {
    (void)signal(SIGINT, SIG_IGN);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (size_t i = 0; i < crew->count; i++)
        close(crew->sockets[i]);
    struct board *board = crew->board;
    struct load load = {.client = crew->count, .stop = &board->stop, .tally = &board->tallies[crew->count]};
    bool ok = cli_connect(cli, settings_client_options(settings)) &&
              slots_open(cli, &load.slots, settings, oracles) && obey_orders(cli, &load, socket);
    if (!ok && !atomic_exchange(&board->failed, true)) {
        board->failure = cli->failure;
        atomic_store(&board->stop, true);
    }
    mmd_close(cli->client);
    slots_close(&load.slots);
}

static bool fail_to_start(struct cli *cli, const struct crew *crew) {
    return cli_fail(cli, FAILURE_SYSTEM, "cannot start client %zu: %s; lower --clients", crew->count + 1,
                    strerror(errno));
}

static bool add_client(struct cli *cli, struct crew *crew, const struct settings *settings,
                       struct oracle *oracles) {
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0)
        return fail_to_start(cli, crew);
    pid_t pid = fork();
    if (pid == 0) {
        close(pair[0]);
        be_client(cli, crew, settings, oracles, pair[1]);
        _exit(0);
    }
    if (pid < 0) {
        fail_to_start(cli, crew);
        close(pair[0]);
    } else {
        crew->pids[crew->count] = pid;
        crew->sockets[crew->count++] = pair[0];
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

bool crew_open(struct cli *cli, struct crew *crew, const struct settings *settings, struct oracle *oracles) {
    crew->board_bytes = sizeof(struct board) + (size_t)settings->clients * sizeof(struct tally);
    void *board = mmap(NULL, crew->board_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (board == MAP_FAILED)
        return fail_to_start(cli, crew);
    crew->board = board;
    stop_on_interrupt = &crew->board->stop;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESETHAND | SA_RESTART},
              NULL);
    raise_descriptor_limit();
    while (crew->count < (size_t)settings->clients)
        if (!add_client(cli, crew, settings, oracles))
            return false;
    return true;
}

void crew_close(struct crew *crew) {
    if (crew->board == NULL)
        return;
    (void)signal(SIGINT, SIG_DFL);
    for (size_t i = 0; i < crew->count; i++) {
        close(crew->sockets[i]);
        if (crew->finished < crew->count) /* it may be waiting for a daemon that never answers */
            kill(crew->pids[i], SIGKILL);
    }
    for (size_t i = 0; i < crew->count; i++)
        waitpid(crew->pids[i], NULL, 0);
    munmap(crew->board, crew->board_bytes);
}

/* A client that is gone shows in crew_wait. */
void crew_order(struct crew *crew, struct order order) {
    crew->finished = 0;
    for (size_t i = 0; i < crew->count; i++)
        (void)send(crew->sockets[i], &order, sizeof order, MSG_NOSIGNAL);
}

/* The first client to fail has written its failure by the time that it sets `stop`. */
static bool take_failure(struct cli *cli, const struct crew *crew) {
    if (!atomic_load(&crew->board->failed))
        return cli_fail(cli, FAILURE_SYSTEM, "client process %d was killed", (int)crew->pids[crew->finished]);
    for (int waited_ms = 0; !atomic_load(&crew->board->stop) && waited_ms < 10 * WAIT_MS; waited_ms++)
        poll(NULL, 0, 1);
    cli->failure = crew->board->failure;
    return false;
}

bool crew_wait(struct cli *cli, struct crew *crew, bool *done) {
    while (crew->finished < crew->count) {
        struct pollfd answer = {.fd = crew->sockets[crew->finished], .events = POLLIN};
        if (poll(&answer, 1, WAIT_MS) <= 0)
            break;
        char byte = 0;
        if (recv(answer.fd, &byte, 1, 0) != 1)
            return take_failure(cli, crew);
        crew->finished++;
    }
    *done = crew->finished == crew->count;
    return true;
}

const struct tally *crew_tally(const struct crew *crew, size_t client) {
    return &crew->board->tallies[client];
}

bool crew_stopped(const struct crew *crew) {
    return atomic_load(&crew->board->stop);
}
