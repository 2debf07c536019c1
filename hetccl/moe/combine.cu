// The two kernels of a low-latency combine. fused_route.py fills in their structures by the names
// of the fields, each of which has 64 bits.

// `source`, `picks` and `weights` are those of rows.Terms.
struct SendSums {
    Shape shape;
    const Byte *source;
    const Index *picks, *received;
    const float *weights;
    Index columns, pieces, needs;
};

// Adds up the experts' outputs for each row that has arrived, straight into its sender's block.
KERNEL send_sums(const __grid_constant__ Ports ports, const __grid_constant__ SendSums given) {
    __shared__ Blocks blocks;
    const Shape &shape = given.shape;
    if (is_unannounced(ports)) return;
    blocks.find(ports, shape);
    await_slots(ports, shape.meeting, false);
    int used = blocks.count(shape, [&](int rank) { return given.received[rank]; });
    for_each(used, given.pieces, [&](Index index, int first, int end) {
        Place place = blocks.place_of(shape, index);
        Span row = blocks.row_at(shape, place);
        for (; first < end; first += AT_ONCE * LANES) {
            float totals[AT_ONCE][WIDTH] = {};
            add(totals, given.source, given.pieces * sizeof(Piece), given.picks, given.weights,
                given.columns, index_of(shape, place), first, end);
            for (int k = 0, piece = first; k < AT_ONCE; k++, piece += LANES)
                if (piece < end) *(Piece *)row.at(shape, piece * sizeof(Piece)) = narrow(totals[k]);
        }
    });
    finish_sending(ports, shape, blocks, given.received, given.needs);
}

// `places` is what send_tokens has filled in for the rank's `count` tokens.
struct ReceiveSums {
    Shape shape;
    const Place *places;
    Piece *out;
    Index count, pieces;
};

// Each thread adds up one piece of a token at a time, from the ranks that the token went to.
KERNEL receive_sums(const __grid_constant__ Ports ports,
                    const __grid_constant__ ReceiveSums given) {
    __shared__ Blocks blocks;
    const Shape &shape = given.shape;
    if (is_unannounced(ports)) return;
    blocks.find(ports, shape);
    await_slots(ports, shape.meeting, true);
    __syncthreads();
    EACH(at, given.count * given.pieces) {
        Index token = at / given.pieces, piece = at - token * given.pieces;
        float totals[WIDTH] = {};
        for (int first = 0; first < shape.width; first += AT_ONCE) {
            Piece held[AT_ONCE] = {};
            for (int k = 0; k < AT_ONCE; k++) {
                if (first + k >= shape.width) continue;
                Place place = given.places[token * shape.width + first + k];
                // A bad id may be raised only by a later call. Until then, a NaN shows that the
                // token's result is wrong.
                if (place.rank == BAD_ID && !piece) totals[0] = __uint_as_float(0x7FC00000);
                if (place.rank < 0) continue;
                held[k] =
                    fetch<Piece>(blocks.row_at(shape, place).at(shape, piece * sizeof(Piece)));
            }
            for (Piece each : held) {
                float term[WIDTH];
                widen(each, term);
                for (int k = 0; k < WIDTH; k++) totals[k] = __fadd_rn(totals[k], term[k]);
            }
        }
        given.out[at] = narrow(totals);
    }
    finish_receiving(ports, shape.meeting);
}
