// The blocks of rows that fixed_buffers.py describes, wherever they are: in slots, or in a buffer.

// What both kernels of a call are told. A block has `head` rows for its header and `block` in all,
// and a token has `width` ids. With ports, `memory` is the block that the rank sends to itself.
// With none, it is every rank's block.
struct Shape {
    Index ranks, rank, head, block, row_bytes, slot_bytes, width;
    Byte *memory;
    Meeting *meeting;
};

// Bytes in a ring of slots. After `room` of them they go on at the ring's start.
struct Span {
    Byte *first;
    Index room;

    __device__ Span from(Index offset) const { return {first + offset, room - offset}; }
    __device__ Byte *at(const Shape &shape, Index offset) const {
        return first + offset - (offset >= room ? RING_SLOTS * shape.slot_bytes : 0);
    }
};

// A row that is in use: the rank whose block has it, and its index there, counting the header's.
struct Place {
    int rank, row;
};

// One for each thread block, in shared memory.
struct Blocks {
    Span of[MOST_RANKS];
    // The rows in use in each block, and in all the blocks before it.
    int counts[MOST_RANKS], earlier[MOST_RANKS + 1];

    // A barrier must follow.
    __device__ void find(const Ports &ports, const Shape &shape) {
        Index rank = threadIdx.x, never = 1LL << 62;
        if (rank >= shape.ranks) return;
        counts[rank] = 0;
        if (!ports.count || rank == shape.rank) {
            of[rank] = {shape.memory + !ports.count * rank * shape.block * shape.row_bytes, never};
            return;
        }
        const Port &port = ports.of[rank - (rank > shape.rank)];
        Index slot = counted_from_base(ports, port.number) % RING_SLOTS;
        of[rank] =
            Span{(Byte *)port.slots, RING_SLOTS * shape.slot_bytes}.from(slot * shape.slot_bytes);
    }

    // Takes the counts from `count_of(rank)`, and returns their sum. The whole block calls this.
    template <typename CountOf>
    __device__ int count(const Shape &shape, CountOf count_of) {
        int rank = threadIdx.x, sum = 0;
        if (rank < shape.ranks) counts[rank] = count_of(rank);
        __syncthreads();
        if (rank < shape.ranks) {
            for (int other = 0; other <= rank; other++) sum += counts[other];
            earlier[rank + 1] = sum;
        }
        if (!rank) earlier[0] = 0;
        __syncthreads();
        return earlier[shape.ranks];
    }

    // Where the `used`th of the rows in use is.
    __device__ Place place_of(const Shape &shape, int used) const {
        int rank = last_at_most(earlier, shape.ranks, used);
        return {rank, (int)shape.head + used - earlier[rank]};
    }

    __device__ Span row_at(const Shape &shape, Place place) const {
        return of[place.rank].from(place.row * shape.row_bytes);
    }
};

// The index of a row in the token buffer.
__device__ Index index_of(const Shape &shape, Place place) {
    return place.rank * shape.block + place.row;
}

// Once every thread block has written its rows, writes the headers and sends the blocks. Every
// thread of the grid calls this.
__device__ void finish_sending(const Ports &ports, const Shape &shape, const Blocks &blocks,
                               const Index *counts, int needs) {
    Index rank = threadIdx.x;
    if (!ends_last(shape.meeting) || rank >= shape.ranks) return;
    Index count = counts[rank], bytes = (shape.head + count) * shape.row_bytes;
    int *header = (int *)blocks.of[rank].first;
    *header++ = count;
    for (Index start = 0; start < shape.block * shape.row_bytes; start += shape.slot_bytes)
        *header++ = min(max(bytes - start, 0LL), shape.slot_bytes);
    *header = needs;
    if (ports.count && rank != shape.rank)
        hand_over(ports, ports.of[rank - (rank > shape.rank)], bytes);
}
