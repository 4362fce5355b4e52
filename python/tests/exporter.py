"""Exports what no library at hand does, by altering the DLPack capsule of a NumPy array."""

import ctypes


class VersionedTensor(ctypes.Structure):
    _fields_ = [
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    ]


_open = ctypes.PYFUNCTYPE(ctypes.POINTER(VersionedTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exporter:
    """Has DLPack and no buffer protocol."""

    def __init__(self, array, **altered):
        self.array = array
        self.altered = altered

    def __dlpack__(self, **arguments):
        capsule = self.array.__dlpack__(**arguments)
        for field, value in self.altered.items():
            setattr(_open(capsule, b"dltensor_versioned").contents, field, value)
        return capsule


class UnversionedExporter(Exporter):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()
