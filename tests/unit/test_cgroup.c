/* Runs in an empty folder, where it lays out the files of /proc and /sys. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include <cmocka.h>

#include "daemon/support/cgroup.h"

static void save(const char *path, const char *text) {
    char folder[256];
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        mkdir(folder, 0700);
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

static void a_slice_limits_its_service(void **state) {
    (void)state;
    save("slice/proc/self/cgroup", "0::/gpu.slice/matmuld.service\n");
    save("slice/sys/fs/cgroup/gpu.slice/cpu.max", "250000 100000\n");
    save("slice/sys/fs/cgroup/gpu.slice/memory.max", "max\n");
    save("slice/sys/fs/cgroup/gpu.slice/matmuld.service/cpu.max", "max 100000\n");
    save("slice/sys/fs/cgroup/gpu.slice/matmuld.service/memory.max", "1048576\n");
    assert_int_equal(cgroup_cores("slice"), 3);
    assert_int_equal(cgroup_memory_bytes("slice"), 1048576);
    save("slice/sys/fs/cgroup/gpu.slice/matmuld.service/cpu.max", "5000 10000\n");
    assert_int_equal(cgroup_cores("slice"), 1);
}

static void a_container_of_version_1_sees_its_group_as_the_root(void **state) {
    (void)state;
    save("one/proc/self/cgroup", "5:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n1:name=systemd:/\n");
    save("one/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    save("one/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    save("one/sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
    assert_int_equal(cgroup_cores("one"), UINT64_MAX);
    assert_int_equal(cgroup_memory_bytes("one"), 4096);
    save("one/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
    assert_int_equal(cgroup_cores("one"), 2);
    assert_int_equal(cgroup_cores("absent"), UINT64_MAX);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_slice_limits_its_service),
        cmocka_unit_test(a_container_of_version_1_sees_its_group_as_the_root),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
