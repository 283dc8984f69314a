// A choice is one token's use of one expert; choice c is number c % top_k of token c / top_k.
#pragma once

// Some choices of one expert: order[first] to order[first + count - 1].
struct alignas(16) ExpertTile {
  int expert, first, count;
};
