#!/bin/sh
# Run as PID 1 of new namespaces: hides the host's state, then becomes a systemd that knows only the units in
# $1/units and those installed with the prefix $1/opt/matmuld. Inside, $1 is /mnt and $1/opt is /opt.
set -eu
[ $$ = 1 ] || { echo "$0 must be PID 1 of its own namespaces" >&2; exit 1; }
mount --make-rprivate /
mount --bind "$1" /mnt
mount --bind /mnt/opt /opt

cp -a /etc/passwd /etc/group /etc/ld.so.cache /mnt/etc
cp -L /etc/os-release /mnt/etc
mount --bind /mnt/etc /etc
for folder in /run /tmp /var/tmp /var/log /var/cache /var/lib /dev; do
    mount -t tmpfs -o mode=755 tmpfs $folder
done
chmod 1777 /tmp /var/tmp
for device in null:3 zero:5 full:7 random:8 urandom:9; do
    mknod -m 666 "/dev/${device%:*}" c 1 "${device#*:}"
done
mknod -m 666 /dev/tty c 5 0
mkdir /dev/pts /dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts
ln -s pts/ptmx /dev/ptmx
mount -t tmpfs tmpfs /dev/shm

mount -t sysfs -o ro sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount --bind -o ro /proc/sys /proc/sys
mount -o remount,bind,ro /

systemd-sysusers /opt/matmuld/lib/sysusers.d/matmuld.conf
cd /
exec env -i container=test SYSTEMD_UNIT_PATH=/mnt/units:/opt/matmuld/lib/systemd/system \
    SYSTEMD_GENERATOR_PATH=/nonexistent SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/nonexistent \
    /lib/systemd/systemd --system --unit=test.target --log-target=console
