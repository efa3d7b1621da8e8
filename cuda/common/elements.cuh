// Reading and writing numbers whose type is known only at run time.
#pragma once
#include "common/numeric.cuh"

// In the order of ELEMENT_TYPES in tmcy/backend/gpu/arrays.py.
enum ElementType { F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64 };

template <class T>
INLINE T read_as(const void* p, int type) {
    switch (type) {
        case F16: return T(from_float16(*static_cast<const u16*>(p)));
        case BF16: return T(from_bfloat16(*static_cast<const u16*>(p)));
        case F32: return T(*static_cast<const float*>(p));
        case F64: return T(*static_cast<const double*>(p));
        case I8: return T(*static_cast<const signed char*>(p));
        case I16: return T(*static_cast<const short*>(p));
        case I32: return T(*static_cast<const int*>(p));
        case I64: return T(*static_cast<const i64*>(p));
        case U8: return T(*static_cast<const u8*>(p));
        case U16: return T(*static_cast<const u16*>(p));
        case U32: return T(*static_cast<const u32*>(p));
        default: return T(*static_cast<const u64*>(p));
    }
}

INLINE void write_real(void* p, int type, double value) {
    switch (type) {
        case F16: *static_cast<u16*>(p) = to_float16(float(value)); break;
        case BF16: *static_cast<u16*>(p) = to_bfloat16(float(value)); break;
        case F32: *static_cast<float*>(p) = float(value); break;
        default: *static_cast<double*>(p) = value;
    }
}

INLINE void write_integer(void* p, int type, i64 value) {
    switch (type) {
        case I8:
        case U8: *static_cast<u8*>(p) = u8(value); break;
        case I16:
        case U16: *static_cast<u16*>(p) = u16(value); break;
        case I32:
        case U32: *static_cast<u32*>(p) = u32(value); break;
        default: *static_cast<i64*>(p) = value;
    }
}
