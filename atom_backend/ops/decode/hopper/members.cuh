// Reads a bundle's members and their query tokens, as ops/decode/sharing/kernels.py stores them.

#include "kernels/mla/rows.cuh"
#include "ops/decode/hopper/call.cuh"

constexpr int BUNDLE_ROWS = 64, MOST_MEMBERS = 8;

DEVICE Member load_member(const DecodeCall& call, int place) {
    const int4 fields = load_four_now(call.members + place);
    return {fields.x, fields.y, fields.z, fields.w};
}

struct Bundle {
    int place, members;
    int common_tiles;  // in lane i, those that member i shares with the one before; 0 just past the last member
    bool starts_here;

    // Its rows, as a span of `call.member_tokens`.
    METHOD QuerySpan span(const DecodeCall& call) const {
        return {place * call.max_seqlen_q, members * call.max_seqlen_q};
    }
};

// From `place` to the end of its bundle. A whole warp calls it.
DEVICE Bundle bundle_at(const DecodeCall& call, int place, int requests) {
    const int lane = threadIdx.x % 32;
    const int common_tiles = lane < MOST_MEMBERS && place + lane < requests ? call.members[place + lane].first_tile : 0;
    const u32 starts = __ballot_sync(ALL_LANES, common_tiles == 0);
    return {place, __ffs(starts >> 1), common_tiles, bool(starts & 1)};
}

// Brings the tokens from `place` on into L1. Asked for with the queries, they would queue behind the first keys.
DEVICE void prefetch_member_tokens(const DecodeCall& call, int place) {
    const int* tokens = call.member_tokens + place * call.max_seqlen_q;
    asm volatile("prefetch.global.L1 [%0];" ::"l"(tokens + threadIdx.x % 32) : "memory");
}

DEVICE int member_token(const Call& of_rows, int place) {
    const DecodeCall& call = static_cast<const DecodeCall&>(of_rows);
    const int token = call.member_tokens[place];
    return token < call.tokens ? token : -1;
}
