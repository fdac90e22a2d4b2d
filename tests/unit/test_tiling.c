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

static void check_few_rows(struct tiling tiling, uint32_t columns) {
    assert_in_range(tiling.readers, 1, FEW_ROWS_WARPS_MAX);
    assert_int_equal(tiling.readers * tiling.warp_rows * 16, tiling.block_rows * tiling.block_columns);
    assert_true(tiling.column_blocks * tiling.block_columns >= columns); /* its blocks do not walk */
}

/* A plan's layout also serves heights and widths that it was not timed on, and kernels with an epilogue. */
static void check_at_every_height(struct block_layout layout, uint32_t columns, uint32_t sms) {
    for (uint32_t rows = 1; rows <= TALLEST; rows++) {
        for (int is_linked = 0; is_linked < 2; is_linked++) {
            struct tiling tiling = tiling_of(layout, rows, columns, sms, is_linked);
            assert_in_range(tiling.row_blocks * tiling.block_rows, rows, rows + tiling.block_rows - 1);
            assert_in_range((tiling.column_blocks - 1) * tiling.block_columns, 0, columns - 1);
            assert_in_range(tiling.stage_bytes, 1, RING_BYTES / 4);
            if (layout.family == FAMILY_FEW_ROWS)
                check_few_rows(tiling, columns);
            else
                check_warpgroup(tiling, is_linked);
        }
    }
}

static void any_layout_gives_blocks_that_a_kernel_takes(void **state) {
    (void)state;
    for (uint32_t width = 16; width <= 128; width += 16) {
        for (uint32_t row_blocks = 1; row_blocks <= H100_SMS; row_blocks += 1 + row_blocks / 2) {
            check_at_every_height((struct block_layout){FAMILY_WARPGROUP, row_blocks, width}, 50257,
                                  H100_SMS);
            check_at_every_height((struct block_layout){FAMILY_WARPGROUP, row_blocks, width}, 1, 16);
            if (width <= 64)
                check_at_every_height((struct block_layout){FAMILY_FEW_ROWS, row_blocks, width}, 2049,
                                      H100_SMS);
        }
    }
}

static void the_first_layout_keeps_most_sms_busy(void **state) {
    (void)state;
    const uint32_t widths[] = {2048, 5120, 28672};
    for (size_t i = 0; i < sizeof widths / sizeof *widths; i++) {
        for (uint32_t rows = 64; rows <= 1024; rows += 64) {
            struct block_layout layouts[TILING_LAYOUTS_MAX];
            assert_in_range(tiling_layouts(FAMILY_WARPGROUP, rows, widths[i], H100_SMS, layouts), 1,
                            TILING_LAYOUTS_MAX);
            struct tiling tiling = tiling_of(layouts[0], rows, widths[i], H100_SMS, false);
            assert_in_range(tiling.row_blocks * tiling.column_blocks, H100_SMS * 3 / 4, H100_SMS);
        }
    }
}

static void few_rows_is_offered_only_where_every_block_has_an_sm(void **state) {
    (void)state;
    struct block_layout layouts[TILING_LAYOUTS_MAX];
    assert_int_not_equal(tiling_layouts(FAMILY_FEW_ROWS, 8, 2048, H100_SMS, layouts), 0);
    assert_int_equal(tiling_layouts(FAMILY_FEW_ROWS, 8, 28672, H100_SMS, layouts), 0);
    assert_int_equal(tiling_layouts(FAMILY_FEW_ROWS, 128, 2048, H100_SMS, layouts), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_layout_gives_blocks_that_a_kernel_takes),
        cmocka_unit_test(the_first_layout_keeps_most_sms_busy),
        cmocka_unit_test(few_rows_is_offered_only_where_every_block_has_an_sm),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
