"""The Python package with PyTorch: tensors on the CPU and the GPU, DataLoader workers, and modules."""

import importlib

import pytest

from harness import ROOT, assert_same_bits, model_file, random_rows
from harness.docs import doc_block
from harness.package import ENVIRONMENT, import_package, run_python

matmuld = import_package()
torch = pytest.importorskip("torch")
Linear = importlib.import_module("matmuld.torch").Linear

N, K = 300, 64
B, A = random_rows(N, K), torch.from_numpy(random_rows(240, K))
SQUARE, BIAS = random_rows(K, K, "f32"), random_rows(1, K, "f32")[0]

needs_cuda = pytest.mark.skipif(not torch.cuda.device_count(), reason="PyTorch has no GPU here")


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    with_bias = {"weights": SQUARE, "vectors": {"bias": BIAS}}
    matrices = {
        "w": B,
        "brain": random_rows(N, K, "bf16"),
        "square": SQUARE,
        "narrowed": {"weights": SQUARE, "dtype": "bf16"},
        "biased": {**with_bias, "epilogue": "x + bias"},
        "transposed": {"weights": SQUARE, "layout": "kn"},
        "clamped": {"weights": SQUARE, "epilogue": "min(x, 100)"},
        "other_bias": {**with_bias, "epilogue": "x - bias"},
    }
    return start_shared_daemon(matrices, config={"default_matrix": "w"})


@pytest.fixture(scope="module")
def client(daemon):
    with matmuld.connect(daemon.socket) as client:
        yield client


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_a_tensor_gives_a_tensor(daemon, client):
    expected = daemon.gemm(A.numpy())
    assert_same_bits(client.gemm(A).numpy(), expected)
    swapped = client.gemm(A.reshape(4, 60, K).transpose(0, 1))
    assert_same_bits(swapped.numpy(), expected.reshape(4, 60, N).transpose(1, 0, 2))

    wide = client.gemm(A.double().requires_grad_())
    assert_same_bits(wide.numpy(), daemon.gemm(A.numpy(), out_dtype="f32").astype("f8"))
    assert_same(tuple(client.top_k(A, 5)), tuple(wide.float().topk(5)))
    assert_same(tuple(client.top_k(A.double() * 2.0**-300, 5)), tuple((wide * 2.0**-300).topk(5)))
    assert_same(client.reduce(A[0], "max"), wide[0].max().float())
    assert_same(client.gemm(A, out=torch.empty(240, N, dtype=torch.float64)), wide)

    out = torch.zeros(N, 240, dtype=torch.bfloat16).T
    assert client.gemm(A.bfloat16(), "brain", out=out) is out
    assert_same(out, client.gemm(A.float(), "brain").bfloat16())
    assert_same(client.gemm(A.bfloat16()[::2], "brain"), out[::2])
    with pytest.raises(matmuld.DtypeError, match=r"got torch\.int64"):
        client.gemm(A.long())
    with pytest.raises(matmuld.DeviceError, match="meta"):
        client.gemm(A.to("meta"))


@pytest.mark.filterwarnings("ignore:.*(fork|DataLoader will create)")
def test_dataloader_workers_use_the_parents_client(client):
    expected = client.gemm(A)
    options = {"num_workers": 2, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(
        A, 120, collate_fn=lambda rows: client.gemm(torch.stack(rows)), **options
    )
    assert_same(torch.cat(list(loader)), expected)
    assert_same(client.gemm(A), expected)


def test_linear_stands_in_at_inference(client):
    linear = torch.nn.Linear(K, N)
    linear.weight.data = torch.from_numpy(B).float()
    layer = Linear.from_linear(linear, client)
    x = A.bfloat16().reshape(2, 120, K)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        expected = linear(x.float()).detach().to(dtype)
        torch.testing.assert_close(layer(x.to(dtype)), expected, atol=1e-4, rtol=4 * torch.finfo(dtype).eps)
    with pytest.raises(RuntimeError, match="inference"):
        layer(x.float().requires_grad_()).sum().backward()
    with pytest.raises(matmuld.ShapeError, match=r"\(300, 8\).*\(300, 64\)"):
        Linear.from_linear(torch.nn.Linear(8, N), client)


def square_layer(bias=True):
    linear = torch.nn.Linear(K, K, bias)
    linear.weight.data = torch.tensor(SQUARE)
    if bias:
        linear.bias.data = torch.tensor(BIAS)
    return linear.requires_grad_(False)


def test_from_linear_adds_the_bias_once_and_allows_for_rounding(client):
    for matrix in ("square", "biased"):
        for dtype in (torch.float32, torch.float64, torch.float16):
            linear, x = square_layer().to(dtype), A.to(dtype)
            tolerance = 0.05 if dtype is torch.float16 else 1e-4
            torch.testing.assert_close(
                Linear.from_linear(linear, client, matrix)(x), linear(x), atol=tolerance, rtol=0
            )
    assert Linear.from_linear(square_layer(), client, "narrowed").bias is not None
    with pytest.raises(matmuld.Error, match="adds a bias already"):
        Linear(client, "biased", bias=torch.tensor(BIAS))


def test_from_linear_refuses_a_matrix_that_computes_something_else(client):
    tuned = square_layer()
    tuned.weight[40, 7] += 0.01
    for linear, matrix, words in [
        (tuned, "square", "output 40 is .* weights"),
        (square_layer(), "transposed", "layout"),
        (square_layer(), "clamped", "epilogue"),
        (square_layer(), "other_bias", "its bias"),
        (square_layer(bias=False), "biased", "its bias"),
    ]:
        with pytest.raises(matmuld.VersionError, match=words):
            Linear.from_linear(linear, client, matrix)


@pytest.mark.cpu_only
def test_distilgpt2_generates_the_same_text(backend):
    pytest.importorskip("transformers")
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        folder = model_file("distilbert/distilgpt2", name).parent
    example = ROOT / "clients/python/examples/lm_head.py"
    output = run_python(example, backend, folder, env={"OMP_NUM_THREADS": 1}, timeout=170)
    without, with_daemon, requests = output.splitlines()
    assert with_daemon == without and len(without) > 70
    assert requests == "20 requests"


@pytest.mark.cpu_only
def test_the_manuals_example(monkeypatch):
    monkeypatch.setenv("PATH", ENVIRONMENT["PATH"])
    names = {}
    exec(doc_block("python.md", "python", "torch.matmul("), names)
    assert names["C"].shape == (8, 2048)


@pytest.mark.cpu_only
def test_the_docs_way_to_convert_a_pickle(start_daemon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"lm_head.weight": torch.from_numpy(B)}, "model.pt")
    exec(doc_block("configuration.md", "python", "model.pt"), {})
    first, second = start_daemon({"converted": tmp_path / "w.safetensors", "w": B}).call("info")["matrices"]
    assert first["version"] == second["version"]


@needs_cuda
@pytest.mark.cuda_only
class TestCudaTensors:
    def test_they_get_the_bits_of_host_rows(self, client):
        for a, matrix in [(A[0], "w"), (A[:0], "w"), (A, "w"), (A.double(), "w"), (A.bfloat16(), "brain")]:
            assert_same(client.gemm(a.cuda(), matrix), client.gemm(a, matrix).cuda())
        tall = A.repeat(100, 1)  # outgrows the first regions
        assert_same(client.gemm(tall.cuda()[::2]), client.gemm(tall[::2]).cuda())
        assert_same(client.top_k(A.cuda(), 7)[:2], tuple(part.cuda() for part in client.top_k(A, 7)[:2]))
        assert_same(client.reduce(A.cuda(), "sum"), client.reduce(A, "sum").cuda())
        for out in (torch.zeros(240, N).cuda(), torch.zeros(N, 240).cuda().T):
            assert client.gemm(A.cuda(), out=out) is out
            assert_same(out.cpu(), client.gemm(A.float()))

    def test_they_keep_the_streams_order(self, client):
        source, a = A.cuda(), torch.zeros_like(A).cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            a.copy_(source)
            first = client.gemm(a)
            second = client.gemm(-a)
            assert_same(first.cpu(), client.gemm(A))
            assert_same(second.cpu(), client.gemm(-A))

    def test_another_device_is_refused(self, client, start_daemon, monkeypatch):
        from matmuld import _driver

        on_cpu = start_daemon({"w": B}, backend="cpu")
        with matmuld.connect(on_cpu.socket) as other, pytest.raises(matmuld.DeviceError, match="has no GPU"):
            other.gemm(A.cuda())
        monkeypatch.setattr(_driver.device(0), "uuid", "another")
        with pytest.raises(matmuld.DeviceError, match="GPU-another, but the daemon is on GPU-"):
            client.gemm(A.cuda())
