/* What the cases of libmatmuld share. They talk to the daemon at $MATMULD_SOCKET, whose process is
 * $DAEMON_PID. It serves "w" (the default; W_N × W_K, label "one"), "big", and the writable "table". */
#ifndef TESTS_CLIENTS_C_CASES_H
#define TESTS_CLIENTS_C_CASES_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "clients/c/matmuld.h"
#include "proto/attributes.h"

enum { W_N = 40, W_K = 24, BIG_N = 256, BIG_K = 256, PATIENCE_US = 30000000 };

#define assert_status(call, wanted) check_status((call), (wanted), __FILE__, __LINE__)
#define assert_ok(call) assert_status(call, MMD_OK)
void check_status(mmd_status status, mmd_status wanted, const char *file, int line);

/* Of the case being run. */
extern mmd_transport transport;

/* Both use that transport. */
mmd_client *connect_with(mmd_options options);
mmd_client *connect_default(void);

mmd_buffer *new_buffer(mmd_client *client, size_t bytes);
/* Seeded f16 values. */
void fill_rows(void *a, size_t count, unsigned seed);
/* For "w" in f16, with just the room that C needs. */
mmd_request request_for(const void *a, void *c, uint64_t m);
/* Compares C with what a connection of its own gets for the same request as a payload. */
void assert_same_as_payload(const mmd_request *request);

void pause_daemon(void);
void resume_daemon(void);
void kill_daemon(void);
/* This process's, of shared memory. */
int count_mappings(void);
int count_descriptors(void);

/* Each ends with an empty entry. */
extern const struct CMUnitTest buffer_cases[], product_cases[], steady_cases[], wait_cases[];

#endif
