// Finds a tile's keys in their cache.

#include "ops/sparse/hopper/step.cuh"
#if SLIDING
#include "ops/sparse/hopper/sliding/team_scheduler.cuh"
#else
#include "ops/sparse/hopper/tile_scheduler.cuh"
#endif

constexpr int V4_ROW_BYTES = 576, V32_SCALES_OFFSET = 512;
constexpr int KEY_BYTES = FORMAT == DEEPSEEK_V32  ? 656
                          : FORMAT == DEEPSEEK_V4 ? V4_ROW_BYTES
                                                  : (LATENT + ROPE) * (FP8_CACHE ? 1 : 2);

// Of a key's chunks of 64 columns. A packed key ends in one more, its rope, which is in bfloat16.
constexpr int FP8_CHUNKS = (LATENT + ROPE) / 64 - (FORMAT != PLAIN);
constexpr int PACKED_ROPE_OFFSET = KEY_BYTES - 128;

// A pass moves four keys of each warp, with eight neighbouring lanes for each.
constexpr int PASSES = WARP_KEYS / 4;

DEVICE u64 of_pass(u64 planned, int pass) { return __shfl_sync(ALL_LANES, planned, 4 * pass + threadIdx.x % 32 / 8); }

// With a policy, ptxas makes an illegal instruction of a copy whose shared address has a part in a uniform register.
// It cannot take apart an address that has been through this.
DEVICE u32 in_one_register(u32 address) { return __shfl_xor_sync(ALL_LANES, address, 0); }

// Like `copy_vector`, with a policy for L2 and without its reading ahead, since a key's neighbours are not wanted.
DEVICE void copy_key_vector(u32 to, u64 from, bool real, u64 policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
                 ::"r"(to), "l"(from), "r"(real ? 16 : 0), "l"(policy) : "memory");
}

DEVICE Element* unpacked_key(const SparseCall& call, int place, int row) {
    return call.copy.keys + i64(place * GROUP_KEYS + row) * (LATENT + ROPE);
}

// A step whose slots have become places in the unpacked copy, which may still be on their way. -1 is a skipped key.
struct Placed {
    Step step;
    int place = -1;

    METHOD Placed(const SparseCall& call, const Step& step) : step(step) {
        const Source& source = call.sources[(step.flags & IN_EXTRA) != 0];
        if (u32(step.slot) >= source.slots) return;
        const unsigned short* from = call.copy.places + group_of(source, step.slot);
        asm volatile("ld.relaxed.cta.global.u16 %0, [%1];" : "=r"(place) : "l"(from));  // as `load_now`
    }
};

// A step whose slots have become addresses.
struct Located {
    int token, flags, seen_by;
    u64 key, v4_scales;  // of this lane's key. The first is 0 if it is skipped.

    METHOD Located(const SparseCall& call, const Step& step)
        : token(step.token), flags(step.flags), seen_by(step.seen_by) {
        const Source& source = call.sources[(flags & IN_EXTRA) != 0];
        const u64 page = u64(source.cache) + source.page_size.quotient(step.slot) * source.page_bytes;
        const int row = source.page_size.remainder(step.slot);
        key = u32(step.slot) < source.slots ? page + row * source.row_bytes : 0;
        v4_scales = page + i64(source.page_size.value) * V4_ROW_BYTES + i64(row) * 8;
    }

    METHOD Located(const SparseCall& call, const Placed& placed)
        : token(placed.step.token), flags(placed.step.flags), seen_by(placed.step.seen_by) {
        key = placed.place < 0 ? 0 : u64(unpacked_key(call, placed.place, u32(placed.step.slot) % GROUP_KEYS));
    }

    // Two lanes have planned each key, and take its lines in turn.
    METHOD void prefetch() const {
        if (!key) return;
        const bool second = threadIdx.x % 32 >= WARP_KEYS;
        if (FORMAT == DEEPSEEK_V4 && second) prefetch_line(reinterpret_cast<const void*>(v4_scales));
#pragma unroll
        for (int offset = 0; offset < KEY_BYTES + 112; offset += 256) {
            const u64 line = key / 128 * 128 + offset + 128 * second;
            if (line < key + KEY_BYTES) prefetch_line(reinterpret_cast<const void*>(line));
        }
    }
};
