// Neighbouring tokens whose picks slide over one list of keys, as a window's do, share a tile of 64 query rows.
//
// For each cache, a team's picks are laid on a line. A token's picks are a range of it, which begins with what they
// have in common with the end of the token's before. Picks with nothing in common follow each other, and cost more.

#include "ops/sparse/hopper/call.cuh"

constexpr int MOST_TEAM_TOKENS = 8;

struct alignas(8) Range {
    int marked_begin, end;  // the first is complemented if the token's picks run backwards along the line

    METHOD int begin() const { return max(marked_begin, ~marked_begin); }
    METHOD int pick_at(int place) const { return marked_begin < 0 ? end - 1 - place : place - marked_begin; }
};

// [teams, 2, MOST_TEAM_TOKENS]. Teams are never split, so the ranges take the place of the partial results.
DEVICE Range* ranges_of(const SparseCall& call, int team, int source) {
    return reinterpret_cast<Range*>(call.partial_out) + (2 * team + source) * MOST_TEAM_TOKENS;
}
