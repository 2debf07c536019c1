// What a copy between two paged caches consists of. The core compiles this file as C, in
// csrc/pages.c, and a device's compiler as the first part of kernel.cu. So all convert alike.
//
// A *plane* is the keys or the values of some heads of one layer. A *cell* is a run of tokens that
// begins at a multiple of its length. An *item* is one plane of one cell, and items are numbered
// cell by cell from token 0. plans.py fills in the planes.

typedef long long Index;

// plans.py lists these in the same order. RAW elements are copied as they are.
enum Format { RAW, FLOAT32, BFLOAT16, FLOAT16, E4M3FN, E4M3FNUZ, E5M2 };

// One end of a plane, in bytes. The last three strides are those of the heads, the tokens and the
// elements, in the order of the plane's loops.
typedef struct {
    Index format, itemsize, address, block, token, outer, middle, inner;
} End;

// The loop whose length is given as 0 is the one over the tokens.
typedef struct {
    End source, target;
    Index outer, middle, inner, factor_bits;
} Plane;

// One call. It copies the tokens from `start` to `stop`, of the items from `first` to `end`.
//
// An end without a block table is *dense*: its blocks are the cells, in order. Its planes'
// addresses count from the start of cell 0, and the byte `skipped` of that count is at `dense`.
typedef struct {
    const Plane *planes;
    Index plane_count;
    const Index *source_blocks;
    Index source_tokens;
    const Index *target_blocks;
    Index target_tokens;
    Index dense, skipped, cell_tokens, start, stop, first, end;
} Copy;

// Three nested loops, over tokens that lie in one block at each end. Each end's `address` is that
// of the first element.
typedef struct {
    End source, target;
    unsigned outer, middle, inner, tokens;
} Box;

__device__ Index least(Index one, Index other) { return one < other ? one : other; }

__device__ Index first_token(const Copy *copy, Index item) {
    Index token = item / copy->plane_count * copy->cell_tokens;
    return token < copy->start ? copy->start : token;
}

__device__ Index end_token(const Copy *copy, Index item) {
    return least((item / copy->plane_count + 1) * copy->cell_tokens, copy->stop);
}

__device__ End end_at(const Copy *copy, End end, const Index *blocks, Index tokens, Index token) {
    Index block = token / tokens;
    end.address += (token - block * tokens) * end.token;
    if (blocks)
        end.address += blocks[block] * end.block;
    else
        end.address += block * end.block - copy->skipped + copy->dense;
    return end;
}

// The box that begins at `token`, and is as long as the two blocks and `end` allow.
__device__ Box box_at(const Copy *copy, const Plane *plane, Index token, Index end) {
    Box box;
    box.source = end_at(copy, plane->source, copy->source_blocks, copy->source_tokens, token);
    box.target = end_at(copy, plane->target, copy->target_blocks, copy->target_tokens, token);
    Index in_source = copy->source_tokens - token % copy->source_tokens;
    Index in_target = copy->target_tokens - token % copy->target_tokens;
    box.tokens = (unsigned)least(end - token, least(in_source, in_target));
    box.outer = plane->outer ? (unsigned)plane->outer : box.tokens;
    box.middle = plane->middle ? (unsigned)plane->middle : box.tokens;
    box.inner = plane->inner ? (unsigned)plane->inner : box.tokens;
    // A middle loop that continues the inner one at both ends becomes part of it.
    for (int turn = 0; turn < 2; turn++) {
        if (box.source.middle != box.inner * box.source.inner) break;
        if (box.target.middle != box.inner * box.target.inner) break;
        box.inner *= box.middle, box.middle = box.outer, box.outer = 1;
        box.source.middle = box.source.outer, box.target.middle = box.target.outer;
    }
    return box;
}

// Whether each pass of the inner loop is a plain copy of consecutive bytes.
__device__ bool has_runs(const Box *box) {
    return box->source.format == RAW && box->source.inner == box->source.itemsize &&
           box->target.inner == box->target.itemsize;
}

// A float format of 8 or 16 bits. `largest` is the code of its largest finite number.
typedef struct {
    unsigned sign, mantissa_bits, bias, largest, nan;
} Narrow;

__device__ Narrow narrow_of(Index format) {
    Narrow bfloat16 = {0x8000, 7, 127, 0x7F7F, 0x7FC0}, float16 = {0x8000, 10, 15, 0x7BFF, 0x7E00};
    Narrow e4m3fn = {0x80, 3, 7, 0x7E, 0x7F}, e4m3fnuz = {0x80, 3, 8, 0x7F, 0x80};
    Narrow e5m2 = {0x80, 2, 15, 0x7B, 0x7F};
    if (format == BFLOAT16) return bfloat16;
    if (format == FLOAT16) return float16;
    if (format == E4M3FN) return e4m3fn;
    if (format == E4M3FNUZ) return e4m3fnuz;
    return e5m2;
}

__device__ float widened(Index format, unsigned code) {
    if (format == BFLOAT16) return __uint_as_float(code << 16);
    Narrow narrow = narrow_of(format);
    unsigned size = code & (narrow.sign - 1), bits;
    if (code == narrow.nan || (size > narrow.largest && size % (1u << narrow.mantissa_bits))) {
        bits = 0x7FC00000;
    } else if (size > narrow.largest) {
        bits = 0x7F800000;
    } else if (size >> narrow.mantissa_bits) {
        bits = (size << (23 - narrow.mantissa_bits)) + ((127 - narrow.bias) << 23);
    } else {
        float step = __uint_as_float((128 - narrow.bias - narrow.mantissa_bits) << 23);
        bits = __float_as_uint(__fmul_rn((float)size, step));
    }
    return __uint_as_float(code & narrow.sign ? bits | 0x80000000 : bits);
}

// Rounds to the nearest number, or to the even one of two. What is too large becomes the largest.
__device__ unsigned narrowed(Index format, float value) {
    Narrow narrow = narrow_of(format);
    unsigned bits = __float_as_uint(value) & 0x7FFFFFFF, dropped = 23 - narrow.mantissa_bits, code;
    if (bits > 0x7F800000) return narrow.nan;
    if (bits < (128 - narrow.bias) << 23) {
        // The last bit of this float is worth as much as a subnormal's, so the sum does the rounding.
        unsigned beside = (128 - narrow.bias + dropped) << 23;
        code = __float_as_uint(__fadd_rn(__uint_as_float(bits), __uint_as_float(beside))) - beside;
    } else {
        bits += (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
        code = (bits - ((127 - narrow.bias) << 23)) >> dropped;
    }
    if (code > narrow.largest) code = narrow.largest;
    // The negative zero of e4m3fnuz is its NaN.
    return __float_as_uint(value) >> 31 && (code || format != E4M3FNUZ) ? code | narrow.sign : code;
}

// Copies or converts one element, between two addresses.
__device__ void move_element(const Box *box, float factor, Index source, Index target) {
    Index from = box->source.format, to = box->target.format, itemsize = box->source.itemsize;
    if (from == RAW) {
        if (itemsize == 1) *(unsigned char *)target = *(const unsigned char *)source;
        if (itemsize == 2) *(unsigned short *)target = *(const unsigned short *)source;
        if (itemsize == 4) *(unsigned *)target = *(const unsigned *)source;
        if (itemsize == 8) *(Index *)target = *(const Index *)source;
        return;
    }
    float value = from == FLOAT32 ? *(const float *)source
                  : itemsize == 2 ? widened(from, *(const unsigned short *)source)
                                  : widened(from, *(const unsigned char *)source);
    value = __fmul_rn(value, factor);
    if (to == FLOAT32)
        *(float *)target = value;
    else if (box->target.itemsize == 2)
        *(unsigned short *)target = (unsigned short)narrowed(to, value);
    else
        *(unsigned char *)target = (unsigned char)narrowed(to, value);
}

__device__ Index address_of(const End *end, unsigned outer, unsigned middle, unsigned inner) {
    return end->address + outer * end->outer + middle * end->middle + inner * end->inner;
}
