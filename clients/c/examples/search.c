/* Creates a table, writes three rows, and finds the two nearest among those in stock. */
#include <inttypes.h>
#include <stdio.h>

#include <matmuld.h>

int main(void) {
    mmd_column stock = {.name = "stock", .type = MMD_INT, .values = (const int64_t[]){0, 4, 9}};
    mmd_table table = {.size = sizeof table,
                       .name = "points",
                       .dim = 2,
                       .metric = MMD_L2,
                       .attributes = &stock,
                       .attribute_count = 1};
    mmd_rows rows = {.size = sizeof rows,
                     .dtype = MMD_F32,
                     .dim = 2,
                     .count = 3,
                     .ids = (const int64_t[]){10, 20, 30},
                     .vectors = (const float[]){0, 0, 2, 3, 1, 1},
                     .attributes = &stock,
                     .attribute_count = 1};
    struct {
        int64_t ids[2];
        float scores[2];
    } best;
    mmd_search_request search = {.size = sizeof search,
                                 .table = "points",
                                 .m = 1,
                                 .dim = 2,
                                 .dtype = MMD_F32,
                                 .k = 2,
                                 .queries = (const float[]){0, 0},
                                 .results = &best,
                                 .where = "stock > 0"};
    mmd_client *client = NULL;
    int failed = mmd_connect(NULL, &client) || mmd_table_create(client, &table) ||
                 mmd_table_upsert(client, "points", &rows) || mmd_search(client, &search, MMD_FOREVER) ||
                 mmd_table_drop(client, "points");
    if (failed)
        (void)fprintf(stderr, "%s\n", mmd_last_error());
    for (int i = 0; !failed && i < 2; i++)
        printf("id %" PRId64 " at distance %g\n", best.ids[i], best.scores[i]);
    mmd_close(client);
    return failed;
}
