/* Times one row against the default matrix, which must be 2048 x 4096 in f16. */
#include <err.h>
#include <matmuld.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

int main(void) {
    enum { N = 2048, K = 4096, CALLS = 1000 };
    mmd_client *client;
    mmd_buffer *a, *c;
    if (mmd_connect(NULL, &client) || mmd_buffer_alloc(client, K * 2, &a) ||
        mmd_buffer_alloc(client, N * 2, &c))
        errx(1, "%s", mmd_last_error());
    memset(mmd_buffer_data(a), 0x3c, K * 2); /* every value is 0x3c3c, about 1.06 */
    mmd_request request = {.size = sizeof request, .m = 1, .k = K, .dtype = MMD_F16};
    request.a = mmd_buffer_data(a), request.c = mmd_buffer_data(c), request.c_bytes = N * 2;
    struct timespec start, end;
    for (int i = -1; i < CALLS; i++) { /* the first call sets up the ring */
        if (mmd_gemm(client, &request, NULL, MMD_FOREVER))
            errx(1, "%s", mmd_last_error());
        clock_gettime(CLOCK_MONOTONIC, i < 0 ? &start : &end);
    }
    double ns = (end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec);
    printf("%.1f us a call; c[0] = 0x%04x\n", ns / CALLS / 1e3, *(uint16_t *)request.c);
    mmd_buffer_free(a), mmd_buffer_free(c);
    mmd_close(client);
}
