"""The sizes and durations of a run: the real ones for a GPU, and small ones that try the suite on a CPU."""

from dataclasses import dataclass

Shape = tuple[int, int]


def shape_text(shape: Shape) -> str:
    return f"{shape[0]}x{shape[1]}"


@dataclass(frozen=True)
class Scale:
    backend: str
    time_factor: float  # multiplies every duration
    reference: Shape
    heights: tuple[int, ...]  # ascending; the last one is the stream's
    shapes: tuple[Shape, ...]
    words: Shape
    f32_large: Shape
    clients: int
    epilogue_heights: tuple[int, ...]
    vocabulary: Shape
    table: Shape
    search: Shape
    search_clients: int
    huge: Shape
    overload_height: int


GPU = Scale(
    backend="cuda",
    time_factor=1,
    reference=(2048, 4096),
    heights=(
        *(1, 2, 4, 5, 6, 8, 15, 16, 17, 25, 32, 34, 63, 64, 93, 128, 172, 289, 492, 952, 969),
        *(8828, 11006, 11938, 12251, 12853, 14915, 15813, 16294),
    ),
    shapes=((4096, 4096), (1024, 8192), (4096, 14336), (5316, 9232), (50257, 768)),
    words=(30522, 384),
    f32_large=(5316, 9232),
    clients=12,
    epilogue_heights=(1, 64, 8828),
    vocabulary=(50257, 768),
    table=(1_000_000, 1024),
    search=(2_000_000, 768),
    search_clients=16,
    huge=(10_000_000, 1024),
    overload_height=969,
)

CPU = Scale(
    backend="cpu",
    time_factor=0.1,
    reference=(128, 256),
    heights=(1, 8, 64, 289, 2000),
    shapes=((64, 512), (503, 64)),
    words=(305, 48),
    f32_large=(53, 92),
    clients=2,
    epilogue_heights=(1, 64),
    vocabulary=(503, 64),
    table=(2000, 64),
    search=(4000, 48),
    search_clients=2,
    huge=(10_000, 32),
    overload_height=8000,
)
