"""Sets up each framework, and RETURNN as a peer, for one benchmark process."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .cells import Framework, Library


def _host_copies(array: np.ndarray, threads: int) -> dict:
    source = np.ascontiguousarray(array).ravel().copy()
    warm = source.copy()
    copies = {"np.copyto": lambda: np.copyto(warm, source)}
    if threads == 2:
        pool, half = ThreadPoolExecutor(1), len(source) // 2

        def in_halves():
            other = pool.submit(np.copyto, warm[half:], source[half:])
            np.copyto(warm[:half], source[:half])
            other.result()

        copies["np.copyto on two threads"] = in_halves
    return copies


def on_numpy() -> Framework:
    from . import idioms_numpy

    return Framework(idioms_numpy, np.asarray, np.asarray, np.asarray, lambda array: _host_copies(array, 1))


def on_torch(threads: int, device: str, dtype: str = "float32") -> Framework:
    import torch

    from . import idioms_torch
    from .everyday import hand_torch

    torch.set_num_threads(threads)

    def array(values):
        raw = torch.tensor(values, device=device)
        return raw.to(getattr(torch, dtype)) if raw.is_floating_point() else raw

    def copies(result):
        source, warm = result.clone(), result.clone()
        others = _host_copies(source.view(torch.uint8).numpy(), threads) if source.is_cpu else {}
        return {"copy_": lambda: warm.copy_(source), **others}

    def backward(function, leaves, upstream):
        result = function()
        return result, *torch.autograd.grad(result, leaves, upstream)

    wait = (lambda: None) if device == "cpu" else torch.accelerator.synchronize
    return Framework(
        idioms_torch,
        array,
        torch.tensor,
        lambda raw: raw.float().numpy(force=True),
        copies,
        wait,
        everyday=hand_torch,
        leaf=torch.Tensor.requires_grad_,
        tolerance=1e-4 if dtype == "float32" else 0.3,  # some idioms add up thousands of values in 16 bits
        backward=backward,
        device=device,
    )


def on_tf(threads: int, traced: bool) -> Framework:
    import tensorflow as tf

    from . import idioms_tf
    from .everyday import hand_tf

    if threads != tf.config.threading.get_intra_op_parallelism_threads():  # it cannot be set once an op has run
        tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.get_logger().setLevel("ERROR")

    def trace(function, args, shapes=None):
        """A graph for any batch. Without ``shapes``, only the features of the first argument have a known size."""

        def spec(raw):
            features = raw is args[0] and raw.shape.rank > 1
            return tf.TensorSpec([None] * (raw.shape.rank - features) + [raw.shape[-1]] * features, raw.dtype)

        if shapes:
            specs = [tf.TensorSpec(shape, arg.dtype) for shape, arg in zip(shapes, args)]
        else:
            specs = [spec(arg) if tf.is_tensor(arg) else arg for arg in args]
        return tf.function(lambda *given: function(*given), autograph=False).get_concrete_function(*specs)

    def copies(result):
        return _host_copies(result.numpy(), threads)

    def backward(function, leaves, upstream):
        with tf.GradientTape() as tape:
            tape.watch(leaves)
            result = function()
        return result, *map(tf.convert_to_tensor, tape.gradient(result, leaves, upstream))  # a gather's is sparse

    return Framework(
        idioms_tf,
        tf.constant,
        tf.constant,
        np.asarray,
        copies,
        trace=trace if traced else None,
        everyday=hand_tf,
        backward=backward,
    )


def on_jax() -> Framework:
    """For the everyday calls only. XLA takes as many threads as the process has cores."""
    from jax import numpy as jnp

    from .everyday import hand_jax

    return Framework(hand_jax, jnp.asarray, jnp.asarray, np.asarray, lambda result: {}, everyday=hand_jax)


class Returnn(Library):
    side = "returnn"

    def __init__(self):
        import returnn.frontend
        import returnn.tensor

        self.ops, self.types = returnn.frontend, returnn.tensor
        self.ops.select_backend_torch()

    def dim(self, size, name, over=()):
        return self.types.Dim(self.tensor(size.int().cpu(), over) if over else size, name=name)

    def tensor(self, raw, dims):
        return self.types.Tensor("x", dims=dims, dtype=str(raw.dtype).removeprefix("torch."), raw_tensor=raw)

    def raw(self, x, dims):
        return x.copy_transpose(dims).raw_tensor


def peers() -> list[Library]:
    """RETURNN, if the ``bench`` extra is installed."""
    return [Returnn()] if importlib.util.find_spec("returnn") else []
