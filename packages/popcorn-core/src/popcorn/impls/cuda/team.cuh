// The threads that share a row: part of a warp, some warps of a block, or all the blocks of a cluster.
#pragma once
#include "packs.cuh"

constexpr int WARP = 32;
constexpr int MOST_THREADS = 512;

// A thread's packs of a row. The team's threads take the packs in turn.
struct Columns {
    int first, step;
    int operator[](int i) const { return first + i * step; }
};

// Not from %clusterid, which the GPU works out in float32.
struct Cluster {
    unsigned size, rank = 0, index = blockIdx.x, count = gridDim.x;

    Cluster(unsigned size) : size(size) {
        if (size > 1) rank = index % size, index /= size, count /= size;
    }
};

struct Add {
    template <int N> Floats<N> operator()(Floats<N> a, Floats<N> b) const {
        UNROLLED (int j = 0; j < N; ++j) a[j] += b[j];
        return a;
    }
};

// `lanes` is how many threads of a block are in one team: a power of two below a warp, or else whole warps. A block of
// a cluster has one team. Shared memory has `slots` packs for each thread's own use, and then the team's messages;
// `Teams.shared` in `_teams.py` gives the total.
class Team {
public:
    const int lanes, lane, index, per_block;

    Team(int lanes, int blocks, int slots)
        : lanes(lanes), lane(threadIdx.x % lanes), index(blocks > 1 ? 0 : threadIdx.x / lanes),
          per_block(blocks > 1 ? 1 : blockDim.x / lanes), cluster(blocks),
          own_slots(shared + threadIdx.x / WARP * WARP * slots + threadIdx.x % WARP),
          messages(shared + slots * blockDim.x + 1) {
#ifdef HAS_CLUSTERS
        if (cluster.size > 1) {
            if (threadIdx.x < 2) inbox(threadIdx.x).open();
            arrive_at_cluster();
        }
#endif
    }

    // A group is a cluster, or a block where there are no clusters.
    int group() const { return cluster.index; }
    i64 first_row() const { return i64(cluster.index) * per_block + index; }
    i64 teams_in_grid() const { return i64(cluster.count) * per_block; }

    bool leads() const { return lane == 0 && cluster.rank == 0; }
    Pack& slot(int i) const { return own_slots[i * WARP]; }

    template <typename T, bool ALIGNED> Columns columns(i64 row, int width) const {
        int own = cluster.rank * lanes + lane, size = cluster.size * lanes;
        return {own * PER_PACK<T> - overhang<T, ALIGNED>(row, width), size * PER_PACK<T>};
    }

    // Joins every thread's values in a fixed order, and gives all of them the result. The whole group must call it.
    template <int N, typename Join = Add> Floats<N> reduce(Floats<N> values, Join join = {}, Floats<N> nothing = {}) {
        values = across_lanes(values, lanes, join);
        int senders = cluster.size * lanes / WARP;
        if (senders <= 1) return values;
        // Rounds alternate between two sets of places, as a fast warp may be one round ahead of a slow one.
        Pack* places = messages + (round % 2 * per_block + index) * senders;
        deliver(places + (cluster.rank * lanes + lane) / WARP, to_pack<float>(slice<4>(values)), senders);
        ++round;
        int readers = min(WARP, 1 << (32 - __clz(senders - 1))), sender = lane & (readers - 1);
        values = sender < senders ? slice<N>(unpack<float>(places[sender])) : nothing;
        _Pragma("unroll 1") for (sender += WARP; sender < senders; sender += WARP) {
            values = join(values, slice<N>(unpack<float>(places[sender])));
        }
        return across_lanes(values, readers, join);
    }

private:
    const Cluster cluster;
    Pack *const own_slots, *const messages;
    unsigned round = 0;

#ifdef HAS_CLUSTERS
    Inbox& inbox(int i) const { return ((Inbox*)(messages - 1))[i]; }
#endif

    template <int N, typename Join> static Floats<N> across_lanes(Floats<N> values, int count, Join join) {
        UNROLLED (int distance = 1; distance < WARP; distance *= 2) {
            if (distance >= count) break;
            Floats<N> other;
            UNROLLED (int j = 0; j < N; ++j) other[j] = __shfl_xor_sync(~0u, values[j], distance);
            values = join(values, other);
        }
        return values;
    }

    // Puts a warp's message in its place in every block of the group, and waits for all the others.
    void deliver(Pack* place, Pack message, int senders) {
#ifdef HAS_CLUSTERS
        if (cluster.size > 1) {
            if (round == 0) await_cluster();  // until every block runs and has opened its inboxes
            Inbox& box = inbox(round % 2);
            if (threadIdx.x == 0) box.expect(senders * sizeof(Pack));
            if (lane % WARP < cluster.size) box.send(lane % WARP, place, message);
            box.await(round / 2);
            return;
        }
#endif
        if (lane % WARP == 0) *place = message;
        __syncthreads();
    }
};
