// The two kernels of a low-latency dispatch. fused_route.py fills in their structures by the names
// of the fields, each of which has 64 bits.

// Where one of a token's ids has sent it. A token goes to a rank only for the first such id.
constexpr int NOWHERE = -1, BAD_ID = -2;

// The offsets, in bytes, of the fields of a RowFormat. `scales` is 0 unless the row is FP8.
struct Fields {
    Index scales, scales_at, weights_at, ids_at;
};

// `id_bytes` is 0 if the tokens follow an earlier dispatch, which has filled in `places` and
// `sent`. A null `ids` would not show that, as an empty tensor is null too. `worst` is
// FixedBuffers.seen.
struct SendTokens {
    Shape shape;
    Fields fields;
    const Byte *tokens, *ids;
    const float *weights;
    Index count, pieces, round_up, id_bytes, all_experts, needs;
    const Index *owners;
    Place *places;
    Index *sent;
    volatile Index *worst;
};

__device__ Index id_at(const SendTokens &given, int at) {
    return given.id_bytes == 8 ? ((const Index *)given.ids)[at] : ((const int *)given.ids)[at];
}

// The rank to which an id sends its token, or NOWHERE.
__device__ int destination(const SendTokens &given, int at) {
    Index owner = entry(given.owners, given.all_experts, id_at(given, at));
    bool sends = owner < given.shape.ranks;
    for (int earlier = at - at % (int)given.shape.width; earlier < at; earlier++)
        sends &= entry(given.owners, given.all_experts, id_at(given, earlier)) != owner;
    return sends ? owner : NOWHERE;
}

// Adds the rows of the tokens from `first` to `end` to the blocks' counts.
__device__ void count_rows(const SendTokens &given, Blocks &blocks, int first, int end) {
    int width = given.shape.width;
    for (int at = first * width + threadIdx.x; at < end * width; at += THREADS)
        if (int rank = destination(given, at); rank != NOWHERE) atomicAdd(blocks.counts + rank, 1);
}

// Where an id sends its token, once the blocks' counts are those of all the tokens before.
__device__ Place new_place(const SendTokens &given, const Blocks &blocks, int at) {
    Index id = id_at(given, at);
    if (id < -1 || id >= given.all_experts) {
        given.worst[id >= 0] = id >= 0 ? id : ~id;
        return {BAD_ID, 0};
    }
    int rank = destination(given, at);
    return {rank, rank == NOWHERE ? 0 : (int)given.shape.head + blocks.counts[rank]};
}

// Stores this thread's place among a token's, in the order of their ranks. A combine adds the
// returned rows in that order on every kind of device, so that all round alike.
__device__ void keep_by_rank(const SendTokens &given, Index token, const Place *places) {
    int own = threadIdx.x, position = 0;
    for (int k = 0; k < given.shape.width; k++)
        position += places[k].rank < places[own].rank + (k < own);
    given.places[token * given.shape.width + position] = places[own];
}

// Writes `value` into each of a token's rows that is not null.
template <typename T>
__device__ void write_all(const Shape &shape, const Span *targets, Index offset, T value) {
    for (int k = 0; k < shape.width; k++)
        if (targets[k].first) *(T *)targets[k].at(shape, offset) = value;
}

// Quantises a token once, and writes it to all of its rows.
__device__ void write_token(const SendTokens &given, Index token, const Span *targets) {
    const Shape &shape = given.shape;
    const Fields &fields = given.fields;
    for (int piece = threadIdx.x; piece < given.pieces; piece += THREADS) {
        Piece packed = ((const Piece *)given.tokens)[token * given.pieces + piece];
        if (!fields.scales) {
            write_all(shape, targets, piece * sizeof(Piece), packed);
            continue;
        }
        float scale;
        write_all(shape, targets, piece * sizeof(Codes), quantised(packed, given.round_up, scale));
        if (piece % (BLOCK / WIDTH) == 0)
            write_all(shape, targets, fields.scales_at + piece / (BLOCK / WIDTH) * 4, scale);
    }
    // The last threads are the likeliest to have had no piece.
    int k = THREADS - 1 - threadIdx.x, at = token * shape.width + k;
    if (!k && fields.scales)
        write_all(shape, targets, fields.scales_at + 4 * fields.scales, (int)FP8);
    if (k >= shape.width) return;
    if (given.weights) write_all(shape, targets, fields.weights_at + 4 * k, given.weights[at]);
    if (given.id_bytes)
        write_all(shape, targets, fields.ids_at + 4 * k,
                  (int)min(max(id_at(given, at), -1LL), given.all_experts));
}

// Each thread block takes a run of the tokens. To find their rows it counts all the tokens before,
// which is quicker than to wait for another block's counts.
KERNEL send_tokens(const __grid_constant__ Ports ports, const __grid_constant__ SendTokens given) {
    __shared__ Blocks blocks;
    __shared__ Place places[MOST_TOPK];
    __shared__ Span targets[MOST_TOPK];
    const Shape &shape = given.shape;
    if (is_unannounced(ports)) return;
    blocks.find(ports, shape);
    __syncthreads();
    await_slots(ports, shape.meeting, false);
    int count = given.count, each = (count + gridDim.x - 1) / gridDim.x, counted = 0;
    for (int token = blockIdx.x * each, end = min(token + each, count); token < end; token++) {
        if (given.id_bytes) count_rows(given, blocks, counted, token), counted = token;
        __syncthreads();
        if (int k = threadIdx.x, at = token * shape.width + k; k < shape.width) {
            Place place = places[k] =
                given.id_bytes ? new_place(given, blocks, at) : given.places[at];
            targets[k] = place.rank < 0 ? Span{} : blocks.row_at(shape, place);
        }
        __syncthreads();
        if (given.id_bytes && threadIdx.x < shape.width) keep_by_rank(given, token, places);
        write_token(given, token, targets);
    }
    if (given.id_bytes && blockIdx.x == gridDim.x - 1) {
        count_rows(given, blocks, counted, count);
        __syncthreads();
        if (threadIdx.x < shape.ranks) given.sent[threadIdx.x] = blocks.counts[threadIdx.x];
    }
    finish_sending(ports, shape, blocks, given.sent, given.needs);
}

// The scales of FP8 rows that are not dequantised. The rows are in batches of `batch`, and strides
// are in bytes. If they `are_exponents`, each is one byte, and four share a column.
struct Scales {
    Byte *first_scale;
    Index batch, batch_stride, row_stride, column_stride, are_exponents;
};

// `ids`, `received` and the layout are filled in if the dispatch `is_new`, and otherwise only read.
// `out` is null if only the weights are wanted. `numbers` and `bytes` are those of fp8.Tables.
// `listed` has room for an Entry for each id and each thread, and `next` is for sort_by_expert.
struct ReceiveTokens {
    Shape shape;
    Fields fields;
    Layout layout;
    Scales out_scales;
    Index is_new, is_flat, holes, pieces, all_experts;
    const Index *local;
    const float *numbers;
    const Byte *bytes;
    Index *ids, *received;
    float *weights;
    Piece *out;
    Entry *listed;
    int *next, *narrow_counts;
    Word *load;
    volatile Index *worst;
};

// Turns the ids of the rows in use into local numbers. Lists those of local experts from
// `listed[first]`, in this warp's run, and returns where the list ends.
__device__ int list_entries(const ReceiveTokens &given, const Blocks &blocks, int first, int end) {
    const Shape &shape = given.shape;
    int width = shape.width, listed = first;
    for (int k = first + threadIdx.x % LANES; first < end; first += AT_ONCE * LANES) {
        Entry held[AT_ONCE];
        for (int j = 0; j < AT_ONCE; j++, k += LANES) {
            held[j] = {-1, -1};
            if (k >= end) continue;
            Place place = blocks.place_of(shape, k / width);
            Index offset = given.fields.ids_at + k % width * 4;
            held[j].at = index_of(shape, place) * width + k % width;
            held[j].expert = fetch<int>(blocks.row_at(shape, place).at(shape, offset));
        }
        for (Entry &each : held) each.expert = entry(given.local, given.all_experts, each.expert);
        for (Entry each : held) {
            bool is_here = each.expert < given.layout.experts;
            Mask here = ballot(is_here);
            if (is_here) given.listed[listed + before(here)] = each;
            listed += lanes_in(here);
            if (each.at >= 0) given.ids[each.at] = each.expert;
            if (each.at >= 0 && !given.is_flat) given.layout.rows[each.at] = -1;
        }
    }
    return listed;
}

// The leader's work in a new dispatch: reads the headers and the ids, and lays the rows out.
__device__ void lay_out(const ReceiveTokens &given, Blocks &blocks) {
    const int FEW_EXPERTS = 128;
    __shared__ int next[WARPS * FEW_EXPERTS];
    const Shape &shape = given.shape;
    // After a failure the slots may hold anything.
    int entries = shape.width * blocks.count(shape, [&](int rank) {
        int count = fetch<int>(blocks.of[rank].first);
        return given.received[rank] = min(max(count, 0), (int)(shape.block - shape.head));
    });
    int run = run_of(entries), first = threadIdx.x / LANES * run;
    int end = list_entries(given, blocks, first, min(first + run, entries));
    Layout layout = given.layout;
    if (given.is_flat) layout.rows = nullptr;
    auto entry_of = [&](int k) { return given.listed[k]; };
    sort_by_expert(layout, first, end, entry_of, layout.experts > FEW_EXPERTS ? given.next : next);
    __syncthreads();
    if (!threadIdx.x) open_meeting(shape.meeting);
    for (int expert = threadIdx.x; expert < layout.experts; expert += THREADS) {
        Index count = layout.counts[expert];
        if (given.load) atomicAdd(given.load + expert, (Word)count);
        if (given.narrow_counts) given.narrow_counts[expert] = count;
        if (layout.room && count > layout.room) given.worst[2] = count - layout.room;
    }
}

__device__ void write_scale(const Scales &out, int row, int column, float scale) {
    int batch = out.batch;
    Byte *first = out.first_scale + row / batch * out.batch_stride + row % batch * out.row_stride;
    if (out.are_exponents)
        first[column / 4 * out.column_stride + column % 4] = __float_as_uint(scale) >> 23;
    else
        *(float *)(first + column * out.column_stride) = scale;
}

// Reads a run of the `used`th row once, and writes it to each of the experts' rows that copy it.
__device__ void unpack(const ReceiveTokens &given, const Blocks &blocks, const float *numbers,
                       int used, int first, int end) {
    const Shape &shape = given.shape;
    const Fields &fields = given.fields;
    Place place = blocks.place_of(shape, used);
    Span row = blocks.row_at(shape, place);
    const Index *targets = given.layout.rows + index_of(shape, place) * shape.width;
    int copies = given.is_flat ? 1 : shape.width;
    auto target_of = [&](int copy) { return given.is_flat ? used : targets[copy]; };
    auto scale_of = [&](int column) {
        return fetch<float>(row.at(shape, fields.scales_at + 4 * column));
    };
    bool keeps_fp8 = given.out_scales.first_scale, dequantises = fields.scales && !keeps_fp8;
    bool format = fields.scales && fetch<int>(row.at(shape, fields.scales_at + 4 * fields.scales));
    for (int column = first; keeps_fp8 && first < LANES && column < fields.scales;
         column += LANES) {
        // Values of e4m3fn are halved to fit e4m3fnuz.
        float scale = scale_of(column) * (FP8 && !format ? 2 : 1);
        for (int copy = 0; copy < copies; copy++)
            if (target_of(copy) >= 0) write_scale(given.out_scales, target_of(copy), column, scale);
    }
    for (; first < end; first += AT_ONCE * LANES) {
        Piece held[AT_ONCE] = {};
        if (dequantises) {
            Codes codes[AT_ONCE] = {};
            float scales[AT_ONCE] = {};
            for (int k = 0, piece = first; k < AT_ONCE; k++, piece += LANES) {
                if (piece >= end) continue;
                codes[k] = fetch<Codes>(row.at(shape, piece * sizeof(Codes)));
                scales[k] = scale_of(piece / (BLOCK / WIDTH));
            }
            for (int k = 0; k < AT_ONCE; k++)
                held[k] = dequantised(codes[k], scales[k], numbers + 256 * format);
        } else {
            for (int k = 0, piece = first; k < AT_ONCE; k++, piece += LANES)
                if (piece < end) held[k] = fetch<Piece>(row.at(shape, piece * sizeof(Piece)));
            for (int k = 0; k < AT_ONCE; k++)
                if (keeps_fp8 && format != FP8) held[k] = converted(held[k], given.bytes);
        }
        for (int copy = 0; copy < copies; copy++) {
            Index target = target_of(copy);
            if (target < 0) continue;
            for (int k = 0, piece = first; k < AT_ONCE; k++, piece += LANES)
                if (piece < end) given.out[target * given.pieces + piece] = held[k];
        }
    }
}

// Whether one of the experts' rows copies no token, if `used` rows have arrived.
__device__ bool is_padding(const ReceiveTokens &given, int used, Index row) {
    const Layout &layout = given.layout;
    // The caller has had `counts` and `offsets` since the first dispatch, and may have changed
    // them.
    if (!given.is_new) return layout.picks[row] < 0;
    if (given.is_flat) return row >= used;
    if (row >= layout.offsets[layout.experts]) return true;
    int expert = last_at_most(layout.offsets, layout.experts, row);
    return row >= layout.offsets[expert] + layout.counts[expert];
}

// Writes the weights, and whatever the leader has left of a new layout: most of it is unused rows'.
__device__ void describe_rows(const ReceiveTokens &given, const Blocks &blocks, int used) {
    const Shape &shape = given.shape;
    const Layout &layout = given.layout;
    int width = shape.width, block = shape.block;
    EACH(at, shape.ranks * block * width) {
        int index = (int)at / width, k = (int)at % width;
        Place place = {index / block, index % block};
        int position = place.row - shape.head, flat_row = blocks.earlier[place.rank] + position;
        bool is_used = position >= 0 && position < blocks.counts[place.rank];
        if (given.weights) {
            Byte *sent = blocks.row_at(shape, place).at(shape, given.fields.weights_at + 4 * k);
            given.weights[at] = is_used && given.ids[at] < layout.experts ? fetch<float>(sent) : 0;
        }
        if (!given.is_new) continue;
        if (!is_used) given.ids[at] = layout.experts;
        if (!is_used && !given.is_flat) layout.rows[at] = -1;
        if (given.is_flat && !k) layout.rows[index] = is_used ? flat_row : -1;
        if (given.is_flat && !k && is_used) layout.picks[flat_row] = index;
    }
    EACH(row, given.is_new * layout.length)
    if (is_padding(given, used, row)) layout.picks[row] = -1;
}

// Padding is seldom read, so it need not stay in the cache.
__device__ void store_zeros(Piece *to) {
#ifdef __HIP__
    *to = Piece{};
#else
    __stcs(to, Piece{});
#endif
}

KERNEL receive_tokens(const __grid_constant__ Ports ports,
                      const __grid_constant__ ReceiveTokens given) {
    __shared__ Blocks blocks;
    __shared__ float numbers[512];
    __shared__ bool leads;
    const Shape &shape = given.shape;
    if (is_unannounced(ports)) return;
    blocks.find(ports, shape);
    if (given.numbers && threadIdx.x < 512) numbers[threadIdx.x] = given.numbers[threadIdx.x];
    await_slots(ports, shape.meeting, true, given.is_new ? &leads : nullptr);
    __syncthreads();
    if (given.is_new && leads) lay_out(given, blocks);
    int used = blocks.count(shape, [&](int rank) { return given.received[rank]; });
    // The padding comes first, so that it does not push the rows out of the cache.
    Index padded = given.out && given.holes == ZERO ? given.layout.length : 0;
    for_each(padded, given.pieces, [&](Index row, int first, int end) {
        if (!is_padding(given, used, row)) return;
        for (int piece = first; piece < end; piece += LANES) {
            store_zeros(given.out + row * given.pieces + piece);
            if (given.out_scales.first_scale && piece < given.fields.scales)
                write_scale(given.out_scales, row, piece, 0);
        }
    });
    for_each(given.out ? used : 0, given.pieces, [&](Index row, int first, int end) {
        unpack(given, blocks, numbers, row, first, end);
    });
    describe_rows(given, blocks, used);
    finish_receiving(ports, shape.meeting);
}
