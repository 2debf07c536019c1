// Kernels that compute where the rows of a high-throughput call go. Each replaces about twenty
// torch kernels, whose launches would take longer than moving the rows. The Python function named
// above each kernel computes the same result with torch.

// HopFinder._keys. `carried` is _Tables.enters_here. `tally` receives the counts, and must start as
// zeros.
KERNEL keys(const Index *chosen, Index tokens, Index width, Index experts, const Index *local,
            Index own_experts, const Index *labels, const Index *domains, Index label,
            Index first_label, Index home, Index first_own, Index room, const bool *carried,
            const Index *home_out, const Index *border_out, Index columns, const Index *incoming,
            Index none, int *keys, Index *ids, unsigned long long *tally) {
    EACH(token, tokens) {
        const Index *own = chosen + token * width;
        bool is_own = token >= first_own && token < first_own + room, wanted = false, near = false;
        for (Index k = 0; k < width; k++) {
            Index to = entry(labels, experts, own[k]), domain = domains[to], key = none;
            bool is_new_rank = true, is_new_domain = true;
            for (Index earlier = 0; earlier < k; earlier++) {
                Index other = entry(labels, experts, own[earlier]);
                is_new_rank &= other != to, is_new_domain &= domains[other] != domain;
            }
            if (domain == home && is_new_rank && to != label && carried[token])
                key = to + home_out[token] - first_label;
            if (domain != home && is_new_domain && is_own)
                key = border_out[(token - first_own) * columns + domain];
            keys[token * (width + 1) + k] = key;
            wanted |= to == label, near |= domain == home;
            Index id = ids[token * width + k] = entry(local, experts, own[k]);
            if (id < own_experts) atomicAdd(tally + 1 + id, 1ULL);
        }
        keys[token * (width + 1) + width] =
            (carried[token] ? near : wanted) ? incoming[token] : none;
        if (wanted) atomicAdd(tally, 1ULL);
    }
}

// layouts._by_expert. The grid is one block.
KERNEL by_expert(const Index *ids, const Index *order, Index entries, Index width, Index experts,
                 Index alignment, Index room, Index length, Index *picks, Index *rows,
                 Index *counts, Index *offsets, int *next) {
    EACH(k, length) picks[k] = -1;
    auto entry_of = [&](int k) {
        int at = order ? order[k / (int)width] * width + k % (int)width : k;
        return Entry{at, (int)ids[at]};
    };
    int run = run_of(entries), first = threadIdx.x / LANES * run;
    Layout layout = {width, experts, alignment, room, length, picks, rows, counts, offsets};
    sort_by_expert(layout, first, min(first + run, (int)entries), entry_of, next);
}
