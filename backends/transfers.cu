// The kernel that carries out a graph's sends and receives. It is compiled after stage.cu.
// hetccl/csrc/p2p/captured.h describes its entries and their placements.

struct Placement {
    unsigned announced, granted, first, is_kept, has_failed;
    unsigned started[RING_SLOTS], ended[RING_SLOTS];
};

struct Transfer {
    volatile Placement *placement;
    volatile unsigned *alarm;
    char *tensor, *slots, *ring;
    Word bytes : 62, sends : 1, describes : 1;
    unsigned piece_bytes, slot_bytes;
};

struct Transfers {
    Transfer of[MOST_CAPTURED_TRANSFERS];
};

template <typename Unit>
__device__ void copy_units(char *target, const char *source, unsigned first, unsigned end) {
    const int AT_ONCE = 8;
#pragma unroll 1
    for (unsigned index = first + threadIdx.x; index < end; index += AT_ONCE * blockDim.x) {
        Unit held[AT_ONCE] = {};
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++)
            if (index + k * blockDim.x < end)
                held[k] = fetch((const Unit *)source + index + k * blockDim.x);
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++)
            if (index + k * blockDim.x < end) ((Unit *)target)[index + k * blockDim.x] = held[k];
    }
}

__device__ void copy_by_block(char *target, const char *source, unsigned bytes) {
    unsigned aligned = ((Word)target | (Word)source) % 16 ? 0 : bytes / 16 * 16;
    copy_units<uint4>(target, source, 0, aligned / 16);
    copy_units<unsigned char>(target, source, aligned, bytes);
}

// Has the block wait for a word in host memory. Returns false if the group fails first.
__device__ bool block_waits(const Transfer &transfer, const volatile unsigned *word,
                            unsigned target) {
    bool has_come = true;
    if (!threadIdx.x) {
        SPIN_UNTIL((has_come = reached(*word, target)) || transfer.placement->has_failed);
        acquire();
    }
    return __syncthreads_and(has_come);
}

// Moves every RING_SLOTS-th piece, beginning with the block's own index.
__device__ void move_pieces(const Transfer &transfer, unsigned first) {
    auto filled = (volatile unsigned *)transfer.ring;
    auto drained = (volatile unsigned *)(transfer.ring + COUNTER_BYTES);
    auto own = transfer.sends ? filled : drained, theirs = transfer.sends ? drained : filled;
#pragma unroll 1
    for (Word piece = blockIdx.x; piece * transfer.piece_bytes < transfer.bytes;
         piece += RING_SLOTS) {
        Word offset = piece * transfer.piece_bytes, rest = transfer.bytes - offset;
        unsigned number = first + piece, slot = number % RING_SLOTS;
        unsigned bytes = rest < transfer.piece_bytes ? rest : transfer.piece_bytes;
        if (!block_waits(transfer, theirs, number + 1 - transfer.sends * RING_SLOTS)) return;
        char *in_slot = transfer.slots + (Word)slot * transfer.slot_bytes;
        char *in_tensor = transfer.tensor + offset;
        copy_by_block(transfer.sends ? in_slot : in_tensor, transfer.sends ? in_tensor : in_slot,
                      bytes);
        // The counter must advance in order, so the piece before this one comes first.
        if (!block_waits(transfer, own, number)) return;
        if (threadIdx.x) continue;
        if (transfer.describes)
            *(volatile Word *)(transfer.ring + 2 * COUNTER_BYTES + slot * DESCRIPTOR_STRIDE) =
                bytes;
        __threadfence_system();
        *own = number + 1;
    }
}

// Each row of the grid takes one transfer, with a block for each slot of its ring. All blocks must
// be able to run at once, which the bounds allow for.
extern "C" __global__ void __launch_bounds__(TRANSFER_THREADS, 4)
    hetccl_transfers(const __grid_constant__ Transfers transfers) {
    const Transfer &transfer = transfers.of[blockIdx.y];
    volatile Placement *placement = transfer.placement;
    unsigned replay = 0;
    bool is_announced = true;
    if (!threadIdx.x) {
        replay = placement->started[blockIdx.x] + 1;
        is_announced = reached(placement->announced, replay);
        if (is_announced)
            placement->started[blockIdx.x] = replay;
        else
            *transfer.alarm = 1;
    }
    if (!__syncthreads_and(is_announced)) return;
    if (block_waits(transfer, &placement->granted, replay)) {
        if (!placement->is_kept)
            move_pieces(transfer, placement->first);
        else if (!blockIdx.x)
            copy_by_block(transfer.tensor, (char *)placement + PLACEMENT_BYTES, transfer.bytes);
    }
    __syncthreads();
    if (threadIdx.x) return;
    __threadfence_system();
    placement->ended[blockIdx.x] = replay;
}
