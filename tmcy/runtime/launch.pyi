def encode_tensor_map(address: int, shape: list[int], strides: list[int], box: list[int], swizzled: bool) -> bytes: ...

class Launch:
    def submit(self, stream: int) -> None: ...

class KernelLaunch(Launch):
    def __init__(
        self,
        function: int,
        argument: bytes,
        grid: tuple[int, ...],
        threads: int,
        shared_bytes: int,
        cluster: int,
        overlap: bool,
    ) -> None: ...

class MatmulLaunch(Launch):
    def __init__(self, plan: object, weights: int, inputs: int, out: int, beta: float) -> None: ...

class Graph:
    def __init__(self, launches: list[Launch], stream: int) -> None: ...
    def upload(self, stream: int) -> None: ...
    @property
    def ptr(self) -> int: ...
