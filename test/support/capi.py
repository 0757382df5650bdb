"""The runtime's C API through ctypes, with the checking mode that the tools do not offer."""

import ctypes as c
from contextlib import contextmanager

from tools import BUILD

DEVICES = {"cpu": 1, "cuda": 2}
CHECK_ON, CHECK_ARENA = 1, 2


class Sized(c.Structure):
    def __init__(self, **fields):
        super().__init__(size=c.sizeof(self), **fields)


class Options(Sized):
    _fields_ = (
        ("size", c.c_size_t),
        ("device", c.c_int),
        ("check", c.c_int),
        ("weights", c.c_char_p),
        ("seed", c.c_uint64),
    )


class Step(Sized):
    _fields_ = (
        ("size", c.c_size_t),
        ("learning_rate", c.c_double),
        ("weight_decay", c.c_double),
        ("keep_order", c.c_int),
    )


class Result(Sized):
    """Shorter than the library's, as that of a caller built against an older header would be."""

    _fields_ = (("size", c.c_size_t), ("loss", c.c_double))


library = c.CDLL(str(BUILD / "lib/libmemopt.so"))
library.memopt_last_error.restype = c.c_char_p


def check(status):
    assert status == 0, library.memopt_last_error().decode()


class Session:
    def __init__(self):
        self.handle = c.c_void_p()
        self.dataset = c.c_void_p()

    def train_step(self, learning_rate):
        step, result = Step(learning_rate=learning_rate, keep_order=1), Result()
        check(library.memopt_train_step(self.handle, self.dataset, c.byref(step), c.byref(result)))
        return result.loss

    def predict(self, path):
        check(library.memopt_predict(self.handle, self.dataset, bytes(path)))

    def save_weights(self, path):
        check(library.memopt_save_weights(self.handle, bytes(path)))


@contextmanager
def open_session(program, data, device, check_mode=CHECK_ARENA):
    session = Session()
    options = Options(device=DEVICES[device], check=check_mode)
    try:
        check(library.memopt_dataset_open(bytes(data), c.byref(session.dataset)))
        check(library.memopt_open(bytes(program), c.byref(options), c.byref(session.handle)))
        yield session
    finally:
        library.memopt_close(session.handle)
        library.memopt_dataset_close(session.dataset)
