// Groups rows by expert, as layouts._by_expert does, with a stable counting sort in one block.

// One of the ids of a row of the token buffer: its index among all of those, and its local expert.
struct alignas(8) Entry {
    int at, expert;
};

// The sizes that decide a layout, and the tensors of layouts.Layout. If `room` is not 0, each
// expert gets that many rows.
struct Layout {
    Index topk, experts, alignment, room, length;
    Index *picks, *rows, *counts, *offsets;
};

// Fills in `counts` and `offsets`, and then `picks` and `rows` for the entries, unless `rows` is
// null. Each warp has a run of the entries, from `first` to `end`, which follows the run of the
// warp before. `next` has room for a count for each warp and expert.
template <typename EntryOf>
__device__ void sort_by_expert(const Layout &layout, int first, int end, EntryOf entry_of,
                               int *next) {
    int lane = threadIdx.x % LANES, experts = layout.experts;
    int *own = next + threadIdx.x / LANES * experts;
    for (int expert = lane; expert < experts; expert += LANES) own[expert] = 0;
    sync_warp();
    for (int k = first + lane; k < end; k += LANES)
        if (int expert = entry_of(k).expert; expert < experts) atomicAdd(own + expert, 1);
    __syncthreads();
    // The first warp turns the counts into the row at which each warp's share of an expert starts.
    for (int expert = lane, start = 0; threadIdx.x < LANES && expert - lane <= experts;
         expert += LANES) {
        int count = 0, alignment = layout.alignment;
        for (int warp = 0; warp < WARPS && expert < experts; warp++)
            count += next[warp * experts + expert];
        int size = layout.room ? layout.room : (count + alignment - 1) / alignment * alignment;
        int sum = size;
        for (int step = 1; step < LANES; step *= 2) {
            int earlier = from_below(sum, step);
            if (lane >= step) sum += earlier;
        }
        int row = start + sum - size;
        start += from_last(sum);
        if (expert <= experts) layout.offsets[expert] = row;
        if (expert >= experts) continue;
        layout.counts[expert] = count;
        for (int k = expert; k < WARPS * experts; k += experts) {
            int share = next[k];
            next[k] = row, row += share;
        }
    }
    __syncthreads();
    for (int k = first + lane; layout.rows && k - lane < end; k += LANES) {
        Entry found = k < end ? entry_of(k) : Entry{-1, experts};
        bool is_here = found.expert < experts;
        Mask alike = matching(found.expert, experts);
        int row = is_here ? min(own[found.expert] + before(alike), (int)layout.length - 1) : -1;
        sync_warp();
        if (is_here && !before(alike)) own[found.expert] += lanes_in(alike);
        sync_warp();
        if (found.at >= 0) layout.rows[found.at] = row;
        if (row >= 0) layout.picks[row] = found.at / (int)layout.topk;
    }
}

// The length of each warp's run, if a block has `entries` in all.
__device__ int run_of(int entries) { return (entries + THREADS - 1) / THREADS * LANES; }
