"""The script in which onnxruntime runs. It imports nothing of onnx2fx, nor torch.

Requests and replies are pickles. The first request loads a model, and each later one
runs it. A reply is an error's text, or a count and then that many values.
"""

import ctypes
import importlib
import os
import pickle
import queue
import threading
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

# What onnxruntime takes and gives only as bytes, with ONNX's code and the dtype.
_RAW = {
    "tensor(bfloat16)": (16, "bfloat16"),
    "tensor(float8e4m3fn)": (17, "float8_e4m3fn"),
    "tensor(float8e4m3fnuz)": (18, "float8_e4m3fnuz"),
    "tensor(float8e5m2)": (19, "float8_e5m2"),
    "tensor(float8e5m2fnuz)": (20, "float8_e5m2fnuz"),
}


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # onnxruntime prints some of its errors
    # On Windows, loading a library deadlocks while another thread waits on stdin.
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    disable_telemetry()
    with suppress(Exception):  # `_load` meets the error again, and reports it
        importlib.import_module("onnxruntime")
    requests = queue.SimpleQueue[Any]()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    session = None
    while True:
        values: list[Any] = []
        try:
            if session is None:
                session = _load(*requests.get())
            else:
                values = _run(session, *requests.get())
            pickle.dump(len(values), replies)
        except Exception as error:  # its errors have no base class of their own
            pickle.dump(str(error).strip(), replies)
        while values:  # one at a time, so that there are never two copies of them all
            pickle.dump(values.pop(0), replies, protocol=5)
        replies.flush()


def _listen(pipe: BinaryIO, requests: queue.SimpleQueue[Any]) -> None:
    """Ends the process when its parent is gone, even in an endless Loop."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(1)


def disable_telemetry() -> None:
    """onnxruntime reads this on import. Its events can name the model."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def _load(model: bytes, folder: str | None, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = False  # or freed values stay in memory
    options.log_severity_level = 4
    options.add_session_config_entry("session.load_model_format", "ONNX")
    if folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, folder)
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model, options, providers=providers)


def _run(session: Any, names: list[str] | None, feeds: dict[str, Any]) -> Any:
    from onnxruntime import OrtValue

    for port in session.get_inputs():
        if port.type in _RAW:
            array, code = feeds[port.name], _RAW[port.type][0]
            bits = array.view(f"u{array.itemsize}")
            feeds[port.name] = OrtValue.ortvalue_from_numpy_with_onnx_type(bits, code)
    wanted = [port for port in session.get_outputs() if not names or port.name in names]
    if not any(port.type in _RAW for port in wanted):
        return session.run(names, feeds)
    values = {
        name: each if isinstance(each, OrtValue) else OrtValue.ortvalue_from_numpy(each)
        for name, each in feeds.items()
    }
    return list(map(_array, session.run_with_ort_values(names, values)))


def _array(value: Any) -> Any:
    if value.data_type() not in _RAW:
        return value.numpy()
    import ml_dtypes  # it takes longer than all the other imports together

    dtype = getattr(ml_dtypes, _RAW[value.data_type()][1])
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, dtype).reshape(value.shape())


if __name__ == "__main__":
    main()
