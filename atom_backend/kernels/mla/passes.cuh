// How a warpgroup's threads divide the rows that they copy, and where their query rows lie in global memory.

#include "kernels/mla/tile.cuh"

// A pass moves 16 rows: eight neighbouring threads take the eight vectors of one row's chunk.
constexpr int PASS_ROWS = 16;

DEVICE int row_of_pass(int pass) { return pass * PASS_ROWS + threadIdx.x % WARPGROUP / 8; }

struct QueryRow {
    const Element *latent, *rope;
    bool real;
};

DEVICE QueryRow query_row(const Call& call, const Tile& tile, int pass) {
    const int row = tile.first_row + row_of_pass(pass);
    const RowPlace place = place_of(call, tile.span.first_token, row);
    const int token = place.first_token + call.heads.quotient(place.row), head = call.heads.remainder(place.row);
    return {call.q_latent + token * call.latent_token + head * call.latent_head,
            call.q_rope + token * call.rope_token + head * call.rope_head,
            place.exists && row < tile.span.tokens * call.heads.value};
}
