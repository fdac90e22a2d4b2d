#include "daemon/front/socket/exchange.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/front/socket/connection.h"

enum { EXCHANGE_BYTES = 2048 }; /* what is charged for an exchange and a gemm's task */

static struct budget *budget_of(const struct exchange *exchange) {
    return &exchange->connection->service->budget;
}

static bool charge(struct connection *connection, enum budget_account *account) {
    struct budget *budget = &connection->service->budget;
    struct error error;
    *account = BUDGET_BUFFERS;
    if (budget_take(budget, *account, EXCHANGE_BYTES, &error))
        return true;
    *account = BUDGET_REFUSALS;
    if (connection->queue.count > 0)
        return budget_take(budget, *account, EXCHANGE_BYTES, &error);
    budget_overdraw(budget, *account, EXCHANGE_BYTES);
    return true;
}

struct exchange *exchange_create(struct connection *connection) {
    enum budget_account account = BUDGET_BUFFERS;
    if (!charge(connection, &account))
        return NULL;
    struct exchange *exchange = malloc(sizeof *exchange);
    if (exchange == NULL) {
        budget_give(&connection->service->budget, account, EXCHANGE_BYTES);
        return NULL;
    }
    *exchange = (struct exchange){
        .connection = connection, .account = account, .charged_bytes = EXCHANGE_BYTES, .queued = true};
    text_init(&exchange->line);
    exchange_set_id(exchange, &(const struct frame_id){.kind = ID_NONE});

    struct exchange_queue *queue = &connection->queue;
    *(queue->first == NULL ? &queue->first : &queue->last->next) = exchange;
    queue->last = exchange;
    queue->count++;
    connection->holders++;
    return exchange;
}

/* Everything but the reply's line. */
static void release_work(struct exchange *exchange) {
    if (exchange->release != NULL)
        exchange->release(exchange);
    exchange->release = NULL;
    tensor_release(&exchange->payload);
    tensor_release(&exchange->results[0]);
    tensor_release(&exchange->results[1]);
}

static void destroy(struct exchange *exchange) {
    struct connection *connection = exchange->connection;
    release_work(exchange);
    budget_give(budget_of(exchange), exchange->account, exchange->charged_bytes);
    text_free(&exchange->line);
    free(exchange->task);
    free(exchange);
    connection_drop_holder(connection);
}

void exchange_dequeue(struct exchange *exchange) {
    struct connection *connection = exchange->connection;
    exchange_close_fds(exchange);
    connection->queue.first = exchange->next;
    connection->queue.count--;
    connection->queue.bytes -= exchange->weight_bytes;
    exchange->queued = false;
    if (exchange->owed)
        roster_settle_debt(connection->roster);
    if (!exchange->away)
        destroy(exchange);
}

void exchange_set_id(struct exchange *exchange, const struct frame_id *id) {
    struct text *line = &exchange->line;
    line->bytes = 0;
    text_add(line, id->kind == ID_NONE ? "{" : "{\"id\":");
    if (id->kind == ID_TEXT) {
        text_add_string(line, id->text);
    } else if (id->kind == ID_NUMBER) {
        text_add_bytes(line, "-", id->number < 0);
        text_add_count(line, id->number < 0 ? -(uint64_t)id->number : (uint64_t)id->number);
    }
    text_add_bytes(line, ",", id->kind != ID_NONE);
    exchange->id_bytes = line->bytes;
}

void *exchange_make_task(struct exchange *exchange, size_t bytes) {
    exchange->task = malloc(bytes);
    if (exchange->task == NULL) {
        struct error error;
        budget_host_exhausted(&error);
        exchange_refuse(exchange, &error);
    }
    return exchange->task;
}

bool exchange_reserve_line(struct exchange *exchange, uint64_t bytes, struct error *error) {
    if (!budget_take(budget_of(exchange), exchange->account, bytes, error))
        return false;
    exchange->charged_bytes += bytes;
    return text_resize(&exchange->line, exchange->line.bytes + bytes) || budget_host_exhausted(error);
}

void exchange_weigh(struct exchange *exchange) {
    uint64_t line_bytes = exchange->answered ? exchange->line.bytes : text_heap_bytes(&exchange->line);
    uint64_t weight_bytes = exchange->request_bytes + line_bytes + exchange->result_bytes;
    exchange->connection->queue.bytes += weight_bytes - exchange->weight_bytes;
    exchange->weight_bytes = weight_bytes;
}

void exchange_leave(struct exchange *exchange) {
    exchange->away = true;
}

void exchange_leave_blocking(struct exchange *exchange) {
    exchange->accepted = exchange->awaits_device = true;
    exchange->connection->reader.blocker = exchange;
    exchange_leave(exchange);
}

void exchange_take_back(struct exchange *exchange) {
    exchange->away = false;
    if (!exchange->queued)
        destroy(exchange);
}

bool exchange_return(struct exchange *exchange) {
    bool wanted = exchange->queued && !exchange->answered;
    exchange_take_back(exchange);
    return wanted;
}

struct text *exchange_succeed(struct exchange *exchange) {
    text_add(&exchange->line, "\"ok\":true");
    return &exchange->line;
}

/* The line is complete, so from now on it costs what it holds. */
static void charge_line(struct exchange *exchange) {
    text_resize(&exchange->line, exchange->line.bytes);
    uint64_t bytes = EXCHANGE_BYTES + text_heap_bytes(&exchange->line);
    if (bytes == exchange->charged_bytes)
        return;
    budget_give(budget_of(exchange), exchange->account, exchange->charged_bytes);
    budget_overdraw(budget_of(exchange), exchange->account, bytes);
    exchange->charged_bytes = bytes;
}

void exchange_answer(struct exchange *exchange) {
    struct connection *connection = exchange->connection;
    text_add(&exchange->line, "}\n");
    exchange->answered = true;
    exchange->awaits_device = false;
    charge_line(exchange);
    exchange_weigh(exchange);
    if (connection->reader.blocker == exchange)
        connection->reader.blocker = NULL;
    connection_schedule(connection);
}

void exchange_fail(struct exchange *exchange, const struct error *error) {
    struct text *line = &exchange->line;
    line->bytes = exchange->id_bytes;
    text_add_failure(line, error);

    exchange->overloaded = error->status == STATUS_OVERLOADED;
    exchange->result_bytes = 0;
    exchange_close_fds(exchange);
    if (!exchange->away)
        release_work(exchange);
    exchange_answer(exchange);
}

void exchange_refuse(struct exchange *exchange, const struct error *error) {
    request_count_refusal(NULL, service_catalog(exchange->connection->service), error->status);
    exchange_fail(exchange, error);
}

void exchange_attach_fds(struct exchange *exchange, const int *fds, size_t count) {
    memcpy(exchange->fds, fds, count * sizeof *fds);
    exchange->fd_count = count;
    exchange->connection->queue.fd_count += count;
}

void exchange_close_fds(struct exchange *exchange) {
    exchange->connection->queue.fd_count -= exchange->fd_count;
    while (exchange->fd_count > 0)
        close(exchange->fds[--exchange->fd_count]);
}
