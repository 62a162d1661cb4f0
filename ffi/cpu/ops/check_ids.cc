// Finds bad ids and offsets. A vectorised pass says whether any is bad, and only then does a slow
// pass look for the first.
#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// The result's sign bit is set unless 0 <= id < height. Unlike a comparison, SSE2 can vectorise it.
template <typename Bits>
Bits Outside(Bits id, Bits height) {
  return id | (height - 1 - id);
}

template <typename Bits>
Bits AnyOutside(const Bits* ids, int64_t begin, int64_t end, Bits height) {
  Bits signs = 0;
  for (int64_t i = begin; i < end; ++i) signs |= Outside(ids[i], height);
  return signs;
}

// Whether all the ids and offsets are good. Bits is the unsigned type of the ids' width.
template <typename Bits>
bool IsClean(const IdCheck& check) {
  const Bits* ids = static_cast<const Bits*>(check.ids);
  const Bits* heights = static_cast<const Bits*>(check.heights);
  const int64_t tables = check.num_tables;
  Bits signs = 0;
  if (check.offsets) {
    BagCSR part;
    part.num_ids = check.IdsInPart();
    part.num_bags = check.num_bags;
    for (int64_t first = 0; first < check.num_offsets; first += part.num_bags + 1) {
      part.offsets = check.offsets + first;
      if (!Summarize(part).valid) return false;
      for (int64_t t = 0; t < tables; ++t) {
        const int64_t share = part.num_bags / tables;
        signs |= AnyOutside(ids, part.Begin(t * share), part.Begin((t + 1) * share), heights[t]);
      }
      ids += part.num_ids;
    }
  } else if (tables == 1) {
    signs = AnyOutside(ids, 0, check.num_ids, heights[0]);
  } else if (tables > 1) {
    for (int64_t first = 0; first + tables <= check.num_ids; first += tables) {
      for (int64_t t = 0; t < tables; ++t) signs |= Outside(ids[first + t], heights[t]);
    }
  }
  return static_cast<std::make_signed_t<Bits>>(signs) >= 0;
}

}  // namespace

Fault FirstFault(const std::vector<IdCheck>& checks) {
  Fault first;
  const auto keep = [&](const Fault& fault) { first = fault; };
  for (const IdCheck& check : checks) {
    if (check.wide_ids ? IsClean<uint64_t>(check) : IsClean<uint32_t>(check)) continue;
    for (uint32_t i = 0; i < check.num_offsets && !first.kind; ++i) check.CheckOffset(i, keep);
    for (uint32_t i = 0; i < check.num_ids && !first.kind; ++i) check.CheckId(i, keep);
    break;
  }
  return first;
}

}  // namespace embag
