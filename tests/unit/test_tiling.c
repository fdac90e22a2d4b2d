#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "daemon/backend/cuda/tiling.h"
#include "kernels/cuda/params.h"

enum { H100_SMS = 132, TALLEST = 1100, RING_BYTES = 196 << 10 };

static void check_warpgroup(struct tiling tiling, bool is_linked) {
    uint32_t rows = tiling.block_rows;
    switch (tiling.stage_atoms) {
    case 4: assert_in_range(rows, 8, WARPGROUP_4_ROWS_MAX); break;
    case 2: assert_in_range(rows, 8, WARPGROUP_2_ROWS_MAX); break;
    case 1: assert_in_range(rows, WARPGROUP_1_ROWS_MIN, WARPGROUP_1_ROWS_MAX); break;
    default: fail();
    }
    assert_int_equal(is_linked ? rows & (rows - 1) : rows % 8, 0);
    assert_int_equal(tiling.readers, tiling.block_columns > 64 ? 8 : 4);
}

/* A plan's layout also serves heights and widths that it was not timed on, and kernels with an epilogue. */
static void check_at_every_height(struct block_layout layout, uint32_t columns, uint32_t sms) {
    for (uint32_t rows = 1; rows <= TALLEST; rows++) {
        for (int is_linked = 0; is_linked < 2; is_linked++) {
            struct tiling tiling = tiling_of(layout, rows, columns, sms, is_linked);
            assert_in_range(tiling.row_blocks * tiling.block_rows, rows, rows + tiling.block_rows - 1);
            assert_in_range((tiling.column_blocks - 1) * tiling.block_columns, 0, columns - 1);
            assert_in_range(tiling.stage_bytes, 1, RING_BYTES / 4);
            check_warpgroup(tiling, is_linked);
        }
    }
}

static void any_layout_gives_blocks_that_a_kernel_takes(void **state) {
    (void)state;
    for (uint32_t width = 16; width <= 128; width += 16) {
        for (uint32_t row_blocks = 1; row_blocks <= H100_SMS; row_blocks += 1 + row_blocks / 2) {
            check_at_every_height((struct block_layout){row_blocks, width}, 50257, H100_SMS);
            check_at_every_height((struct block_layout){row_blocks, width}, 1, 16);
        }
    }
}

static void the_first_layout_keeps_most_sms_busy(void **state) {
    (void)state;
    const uint32_t widths[] = {2048, 5120, 28672};
    for (size_t i = 0; i < sizeof widths / sizeof *widths; i++) {
        for (uint32_t rows = 64; rows <= 1024; rows += 64) {
            struct block_layout layouts[TILING_LAYOUTS_MAX];
            assert_in_range(tiling_layouts(rows, widths[i], H100_SMS, layouts), 1, TILING_LAYOUTS_MAX);
            struct tiling tiling = tiling_of(layouts[0], rows, widths[i], H100_SMS, false);
            assert_in_range(tiling.row_blocks * tiling.column_blocks, H100_SMS * 3 / 4, H100_SMS);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_layout_gives_blocks_that_a_kernel_takes),
        cmocka_unit_test(the_first_layout_keeps_most_sms_busy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
