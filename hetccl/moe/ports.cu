// A kernel's side of hetccl/csrc/halves.h: how a whole grid waits for slots, and hands them over.

typedef unsigned long long Word;

// halves.h describes these two, and table.h the bases.
struct Port {
    Word slots, awaited, handed, descriptors, number;
};

struct Ports {
    unsigned count, messages, slot_bytes, stamp;
    unsigned waits, progress;
    Word *bases;
    volatile unsigned *alarm, *finished;
    Word call_number;
    Port of[MOST_PORTS];
};

enum Base { PROGRESS, CALL_NUMBER, STAMP };

// Device memory in which the blocks of a grid meet. It is zero before and after each kernel.
struct Meeting {
    unsigned started, is_open, ended;
};

#ifdef __HIP__
#define __grid_constant__
#endif

#ifndef SPIN_UNTIL
#define SPIN_UNTIL(condition) while (!(condition))
#endif

// Loads from a slot without using the caches, which may still hold its previous message. AMD's
// slots are uncached memory.
template <typename T>
__device__ T fetch(const Byte *from) {
#ifdef __HIP__
    return *(const T *)from;
#else
    return __ldcv((const T *)from);
#endif
}

__device__ unsigned counted_from_base(const Ports &ports, Word word) {
    return word >> 50 ? word + ports.bases[word >> 50] : word;
}

// A replay that the host did not announce has the bases of an earlier one, and must do nothing.
__device__ bool is_unannounced(const Ports &ports) {
    if (!ports.bases || ports.bases[PROGRESS] == ports.progress) return false;
    if (!threadIdx.x) ports.bases[PROGRESS] = 0, *ports.alarm = 1;
    return true;
}

// Lets the other blocks leave `await_slots`. One thread calls this, after a barrier.
__device__ void open_meeting(Meeting *meeting) {
    __threadfence();
    *(volatile unsigned *)&meeting->is_open = 1;
}

// Waits until the slots can be filled, or with `receives`, read. The caller's next barrier holds
// the block until then, so that its other warps can work meanwhile.
//
// The counters are across PCIe, so only the *leader* reads them. That is the first block to start,
// which the others can therefore wait for even if not all fit the GPU at once. If `leads` is given,
// it is set to whether this block is the leader, and the others wait until that calls
// `open_meeting`.
__device__ void await_slots(const Ports &ports, Meeting *meeting, bool receives,
                            bool *leads = nullptr) {
    if (threadIdx.x < THREADS - LANES) return;
    unsigned lane = threadIdx.x % LANES;
    bool meets = ports.waits || leads;
    bool is_first = meets && from_last(lane == LANES - 1 && !atomicAdd(&meeting->started, 1u));
    if (leads && !lane) *leads = is_first;
    if (is_first) {
        for (unsigned k = lane; ports.waits && k < ports.count; k += LANES) {
            const volatile unsigned *counter = (const unsigned *)ports.of[k].awaited;
            unsigned target = counted_from_base(ports, ports.of[k].number) + ports.messages -
                              (receives ? 0 : RING_SLOTS);
            SPIN_UNTIL((int)(*counter - target) >= 0);
        }
#ifdef __HIP__
        __threadfence_system();
#endif
        sync_warp();
        if (!leads && !lane) open_meeting(meeting);
    } else if (meets && !lane) {
        SPIN_UNTIL(*(volatile unsigned *)&meeting->is_open);
        __threadfence();
    }
}

// Whether all the other blocks have ended. This one then sees what they have written.
__device__ bool ends_last(Meeting *meeting) {
    __shared__ bool is_last;
    __syncthreads();
    if (!threadIdx.x) {
        __threadfence();
        is_last = atomicAdd(&meeting->ended, 1u) == gridDim.x - 1;
        if (is_last) meeting->started = meeting->is_open = meeting->ended = 0, __threadfence();
    }
    __syncthreads();
    return is_last;
}

// Sends a port's messages, of which the first `bytes` are in use.
__device__ void hand_over(const Ports &ports, const Port &port, Index bytes) {
    unsigned number = counted_from_base(ports, port.number);
    Word stamp = ports.stamp + (ports.bases ? ports.bases[STAMP] : 0);
    for (unsigned k = 0; port.descriptors && k < ports.messages; k++, bytes -= ports.slot_bytes)
        *(volatile Word *)(port.descriptors + (number + k) % RING_SLOTS * DESCRIPTOR_STRIDE) =
            stamp << 32 | min(max(bytes, 0LL), (Index)ports.slot_bytes);
    __threadfence_system();
    *(volatile unsigned *)port.handed = number + ports.messages;
}

// Hands back the slots that have been read, and ends the call. Every thread of the grid calls this.
__device__ void finish_receiving(const Ports &ports, Meeting *meeting) {
    if (!ends_last(meeting)) return;
    if (unsigned k = threadIdx.x; k < ports.count)
        *(volatile unsigned *)ports.of[k].handed =
            counted_from_base(ports, ports.of[k].number) + ports.messages;
    __syncthreads();
    if (threadIdx.x || !ports.finished) return;
    // Once the call shows as finished, another stream may set the bases of the next replay.
    unsigned number = counted_from_base(ports, ports.call_number);
    if (ports.bases) ports.bases[PROGRESS] = ports.progress + 1;
    __threadfence();
    *ports.finished = number;
}
