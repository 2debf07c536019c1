// Lets launches.py run any kernel, whatever its parameters are.

#include <utility>

// Threads that share nothing can run one after another. For the others, fibers.h has this function.
#ifndef LANES
static void run_block(unsigned threads, void (*body)(void **), void **parameters) {
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) body(parameters);
}
#endif

struct Launchable {
    // Runs the blocks from `first` to `end`, counted row by row.
    void (*run)(unsigned columns, unsigned rows, unsigned threads, unsigned first, unsigned end,
                void **parameters);
    unsigned count, sizes[32];
};

template <typename... Parameters, size_t... Positions>
static void call(void kernel(Parameters...), void **given, std::index_sequence<Positions...>) {
    kernel(*(Parameters *)given[Positions]...);
}

template <auto Kernel, typename... Parameters>
static constexpr Launchable launchable(void (*)(Parameters...)) {
    auto run = [](unsigned columns, unsigned rows, unsigned threads, unsigned first, unsigned end,
                  void **parameters) {
        auto body = [](void **given) {
            call(Kernel, given, std::index_sequence_for<Parameters...>());
        };
        gridDim.x = columns, gridDim.y = rows, blockDim.x = threads;
        for (unsigned block = first; block < end; block++) {
            blockIdx.x = block % columns, blockIdx.y = block / columns;
            run_block(threads, body, parameters);
        }
    };
    return {run, sizeof...(Parameters), {sizeof(Parameters)...}};
}

#define LAUNCHABLE(kernel) Launchable launchable_##kernel = launchable<kernel>(kernel);
