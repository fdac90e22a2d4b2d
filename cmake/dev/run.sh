# shellcheck shell=bash disable=SC2154
# The commands that build and then put a daemon to work.

# Exit status 69 is the daemon's own word for no driver or no device.
demo_backend() {
    local status=0
    if ! has_cuda_module; then
        say "this build has no CUDA module, so the demo passes --backend cpu"
        echo cpu
        return
    fi
    "$build/bin/matmuld" --check --matrix demo=random:16x16 2>/dev/null || status=$?
    if ((status == 69)); then
        say "there is no GPU here, so the demo passes --backend cpu"
        echo cpu
    else
        echo cuda
    fi
}

dev_demo() {
    dev_build
    local backend
    backend=$(demo_backend)
    demo_folder=$(mktemp -d)
    export MATMULD_SOCKET=$demo_folder/socket
    say "matmuld --backend $backend --matrix demo=random:2048x4096"
    "$build/bin/matmuld" --backend "$backend" --matrix demo=random:2048x4096 --set state_dir="$demo_folder" &
    demo_daemon=$!
    trap 'kill "$demo_daemon" 2>/dev/null && wait "$demo_daemon"; rm -rf "$demo_folder"' EXIT
    until "$build/bin/matmulctl" health >/dev/null 2>&1; do
        kill -0 "$demo_daemon" 2>/dev/null || die "the daemon did not start"
        sleep 0.1
    done
    demo_step bench --heights 1,8,64,256 --clients 4 --seconds 1 --random-seed 0
    demo_step create-table fruit --dim 2 --metric l2 --attribute price=float
    demo_step import fruit - <<'END'
{"id": 1, "vector": [0, 0], "attributes": {"price": 4.5}, "payload": "cherry"}
{"id": 2, "vector": [1, 1], "attributes": {"price": 1.2}, "payload": "apple"}
{"id": 3, "vector": [3, 4], "attributes": {"price": 0.8}, "payload": "banana"}
END
    demo_step search fruit '[0, 0]' -k 2 --where 'price < 2' | tee "$demo_folder/found"
    [[ $(<"$demo_folder/found") == '2:2 3:25' ]] || die "the search should have found 2:2 3:25"
    demo_step get fruit 2
    demo_step stats
    kill "$demo_daemon"
    wait "$demo_daemon"
    say "the results were right, and the daemon stopped cleanly"
}

demo_step() {
    say "matmulctl $*"
    "$build/bin/matmulctl" "$@"
}

dev_bench() {
    need_packages libopenblas-dev
    need_python tests/requirements.txt
    dev_build
    PYTHONPATH=$build/lib/python${PYTHONPATH:+:$PYTHONPATH} "$python" bench/run.py "$@"
}

dev_soak() {
    need_python tests/requirements.txt
    dev_build
    PYTHONPATH=tests "$python" -m soak "$@"
}
