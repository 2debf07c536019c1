// The kernel that copies between two paged caches, on NVIDIA and AMD alike. It follows items.cu.
// Each block of threads takes one item.

struct alignas(16) Piece {
    unsigned words[4];
};

// Whether the box's runs can be moved in aligned pieces.
__device__ bool has_pieces(const Box &box) {
    Index bits = box.source.address | box.target.address | box.inner * box.source.itemsize;
    if (box.outer > 1) bits |= box.source.outer | box.target.outer;
    if (box.middle > 1) bits |= box.source.middle | box.target.middle;
    return has_runs(&box) && bits % sizeof(Piece) == 0;
}

// Calls move(source, target) for this thread's share of a box's steps.
template <typename Move>
__device__ void for_each(const Box &box, Move move) {
    unsigned steps = box.outer * box.middle * box.inner;
    for (unsigned step = threadIdx.x; step < steps; step += blockDim.x) {
        unsigned row = step / box.inner, inner = step - row * box.inner;
        unsigned outer = row / box.middle, middle = row - outer * box.middle;
        move(address_of(&box.source, outer, middle, inner),
             address_of(&box.target, outer, middle, inner));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    copy_pages(const Plane *planes, Index plane_count, const Index *source_blocks,
               Index source_tokens, const Index *target_blocks, Index target_tokens, Index dense,
               Index skipped, Index cell_tokens, Index start, Index stop, Index first, Index end) {
    Copy copy = {planes,  plane_count, source_blocks, source_tokens, target_blocks, target_tokens,
                 dense,   skipped,     cell_tokens,   start,         stop,          first,
                 end};
    Index item = first + blockIdx.x, last = end_token(&copy, item);
    const Plane *plane = planes + item % plane_count;
    float factor = __uint_as_float((unsigned)plane->factor_bits);
    for (Index token = first_token(&copy, item); token < last;) {
        Box box = box_at(&copy, plane, token, last);
        token += box.tokens;
        if (has_pieces(box)) {
            box.inner = box.inner * box.source.itemsize / sizeof(Piece);
            box.source.inner = box.target.inner = sizeof(Piece);
            for_each(box, [](Index from, Index to) { *(Piece *)to = *(const Piece *)from; });
        } else {
            for_each(box, [&](Index from, Index to) { move_element(&box, factor, from, to); });
        }
    }
}
