// Asynchronous copies, and mbarriers. The bytes move at once, but may not be touched before the
// wait.
#include <bit>
#include <cstring>

#include "instructions/lanewise.h"
#include "machine/tensor_map.h"

namespace emulator {
namespace {

constexpr uint64_t kInitialised = 0x7e7e7e7e7e7e7e7e;  // what a live mbarrier's bytes hold

enum Source { Whole, Ignored, Sized };

void copy(Warp& w, const Instruction& i, Mask mask) {
  for (const int lane : Lanes{mask}) {
    uint32_t size = i.size;
    if (i.mode == Ignored && w.get(i.operands[2], lane)) size = 0;
    if (i.mode == Sized) size = w.get(i.operands[2], lane);
    if (size > i.size) w.fail(lane, "the source has ", size, " bytes, more than the copy");
    const uint64_t address = w.address(i.operands[0], lane);
    std::byte* to = w.reach(Space::Shared, address, lane, {Access::Copy, i.size});
    if (size < i.size) std::memset(to, 0, i.size);
    if (size > 0) {
      const Access read{Access::Read, size, i.size};
      std::memcpy(to, w.reach(Space::Global, w.address(i.operands[1], lane), lane, read), size);
    }
    w.pending.copies.push_back(
        {shared_offset(address), i.size, uint32_t(lane), w.pending.copy_groups[lane]});
  }
}

void commit(Warp& w, const Instruction&, Mask mask) {
  for (const int lane : Lanes{mask}) ++w.pending.copy_groups[lane];
}

// All but the last `count` groups. With `mode`, it commits first.
void wait_for_groups(Warp& w, const Instruction& i, Mask mask) {
  if (i.mode) commit(w, i, mask);
  std::erase_if(w.pending.copies, [&](const Pending::Copy& c) {
    const bool over = mask >> c.lane & 1 && c.group + i.count < w.pending.copy_groups[c.lane];
    if (over) w.block->shadow.land(c.offset, c.size, w.time);
    return over;
  });
}

// Each use counts as a read of its bytes, so that it is held against the write that made it.
Barrier& mbarrier_at(Warp& w, Space space, uint64_t address, int lane) {
  if (std::memcmp(w.reach(space, address, lane, {Access::Read, 8}), &kInitialised, 8) != 0) {
    w.fail(lane, "the mbarrier is not initialised");
  }
  return w.owner(space, address, lane).mbarriers.at(shared_offset(address));
}

Barrier& mbarrier_at(Warp& w, Space space, Operand operand, int lane) {
  return mbarrier_at(w, space, w.address(operand, lane), lane);
}

void advance(Barrier& barrier) {
  if (barrier.arrived != barrier.expected || barrier.bytes != 0) return;
  barrier.gathered.learn({barrier.agent, barrier.phase + 1});
  barrier.complete();
}

// The lanes' copies so far become the barrier's, as bulk copies are, and then they arrive.
void arrive_after_copies(Warp& w, const Instruction& i, Mask mask) {
  Barrier& barrier = mbarrier_at(w, i.space, i.operands[0], *Lanes{mask});
  std::erase_if(w.pending.copies, [&](const Pending::Copy& c) {
    const bool own = mask >> c.lane & 1;
    if (own) w.block->shadow.hand_over(c.offset, c.size, {barrier.agent, barrier.phase + 1});
    return own;
  });
  barrier.arrived += std::popcount(mask);
  if (barrier.arrived > barrier.expected) {
    w.fail(*Lanes{mask}, "more arrivals than the mbarrier expects");
  }
  advance(barrier);
}

const std::byte* bulk_source(Warp& w, Operand address, uint32_t size, int lane) {
  if (size % 16 != 0) w.fail(lane, "a bulk copy of ", size, " bytes, which is no multiple of 16");
  return w.reach(Space::Global, w.address(address, lane), lane, {Access::Read, size, 16});
}

// Fills a bulk copy's target, and reports to the mbarrier that is operand `last`. With `mode` it is
// a multicast, and the next operand has a bit for each block.
void deliver(Warp& w, const Instruction& i, int lane, int last, uint32_t size, uint32_t alignment,
             const auto& fill) {
  for (const uint32_t rank : Lanes{i.mode ? Mask(w.get(i.operands[last + 1], lane)) : 1}) {
    const auto place = [&](int operand) -> uint64_t {
      const uint64_t address = w.address(i.operands[operand], lane);
      return i.mode ? rank << kRankShift | shared_offset(address) : address;
    };
    Barrier& barrier = mbarrier_at(w, i.space, place(last), lane);
    const Access write{Access::Bulk, size, alignment, {barrier.agent, barrier.phase + 1}};
    if (size) fill(w.reach(i.space, place(0), lane, write));
    barrier.bytes -= size;
    advance(barrier);
  }
}

void copy_bulk(Warp& w, const Instruction& i, Mask mask) {
  for (const int lane : Lanes{mask}) {
    const uint32_t size = w.get(i.operands[2], lane);
    const std::byte* from = bulk_source(w, i.operands[1], size, lane);
    deliver(w, i, lane, 3, size, 16, [&](std::byte* to) { std::memcpy(to, from, size); });
  }
}

void prefetch_bulk(Warp& w, const Instruction& i, Mask mask) {
  for (const int lane : Lanes{mask})
    bulk_source(w, i.operands[0], w.get(i.operands[1], lane), lane);
}

// The operands are the target, the map, three coordinates and the mbarrier.
void copy_box(Warp& w, const Instruction& i, Mask mask) {
  for (const int lane : Lanes{mask}) {
    TensorMap map;
    const Access whole{Access::Read, sizeof map, 64};
    std::memcpy(&map, w.reach(Space::Generic, w.address(i.operands[1], lane), lane, whole),
                sizeof map);
    const auto coordinate = [&](int axis) {
      return int64_t{int32_t(w.get(i.operands[2 + axis], lane))};
    };
    deliver(w, i, lane, 5, 128 * map.box_rows, 1024, [&](std::byte* to) {
      std::memset(to, 0, 128 * map.box_rows);
      for (uint32_t chunk = 0; chunk < 8 * map.box_rows; ++chunk) {
        const uint64_t x = coordinate(0) + chunk % 8 * 8, y = coordinate(1) + chunk / 8,
                       z = coordinate(2);
        if (x >= map.sizes[0] || y >= map.sizes[1] || z >= map.sizes[2]) continue;
        const uint64_t from = map.address + 2 * x + y * map.strides[0] + z * map.strides[1];
        std::memcpy(to + 16 * (chunk ^ (chunk / 8 % 8)),
                    w.reach(Space::Global, from, lane, {Access::Read, 16}), 16);
      }
    });
  }
}

void multicast(Decoder& d) {
  d.instruction.mode = d.has("multicast::cluster");
  if (d.instruction.mode) d.in(2);
}

void tensor(Decoder& d) {
  d.need({"3d", "global", "mbarrier::complete_tx::bytes"});
  d.instruction.space = d.space();
  d.address();
  d.address();
  if (d.list(4) != 3) d.refuse();
  d.address();
  multicast(d);
  d.instruction.run = copy_box;
}

void bulk(Decoder& d) {
  if (d.has("tensor")) return tensor(d);
  Instruction& i = d.instruction;
  const bool prefetches = d.has("prefetch");
  if (prefetches) {
    d.need({"L2"});
  } else {
    d.need({"mbarrier::complete_tx::bytes"});
    i.space = d.space();
    d.address();
  }
  d.need({"global"});
  d.address();
  d.in(4);
  if (!prefetches) d.address(), multicast(d);
  if (d.has("L2::cache_hint")) d.in(8);
  i.run = prefetches ? prefetch_bulk : copy_bulk;
}

void copy_async(Decoder& d) {
  Instruction& i = d.instruction;
  d.need({"async"});
  if (d.has("bulk")) return bulk(d);
  if (d.has("mbarrier")) {
    d.need({"arrive", "noinc", "b64"});
    i.space = d.space();
    d.address();
    return void(i.run = arrive_after_copies);
  }
  if (d.has("commit_group")) return void(i.run = commit);
  if (const int wait = d.choose({"wait_group", "wait_all"}); wait >= 0) {
    i.mode = wait;
    i.count = wait == 0 ? d.immediate() : 0;
    i.run = wait_for_groups;
    return;
  }
  if (d.choose({"ca", "cg"}) < 0 || d.space() != Space::Shared) d.refuse();
  d.need({"global"});
  d.allow({"L2::64B", "L2::128B", "L2::256B"});
  d.address();
  d.address();
  i.size = d.immediate();
  const bool hinted = d.has("L2::cache_hint");
  if (d.left() > hinted) {
    i.mode = d.next_is_predicate() ? Ignored : Sized;
    d.in(4);
  }
  if (hinted) d.in(8);
  i.run = copy;
}

// The operands are the target, `count` floats and the mbarrier.
void send(Warp& w, const Instruction& i, Mask mask) {
  for (const int lane : Lanes{mask}) {
    Barrier& barrier = mbarrier_at(w, i.space, i.operands.back(), lane);
    const Access write{Access::Bulk, 4 * i.count, 4 * i.count, {barrier.agent, barrier.phase + 1}};
    std::byte* to = w.reach(i.space, w.address(i.operands[0], lane), lane, write);
    for (uint32_t n = 0; n < i.count; ++n) {
      std::memcpy(to + 4 * n, &w.lanes<float>(i.operands[1 + n])[lane], 4);
    }
    barrier.gathered.learn({w.agent(lane), w.time});
    barrier.bytes -= write.size;
    advance(barrier);
  }
}

// With no count, it invalidates.
void initialise(Warp& w, const Instruction& i, Mask mask) {
  for (const int lane : Lanes{mask}) {
    const uint64_t address = w.address(i.operands[0], lane);
    std::byte* bytes = w.reach(i.space, address, lane, {Access::Write, 8});
    std::memset(bytes, 0, 8);
    if (i.operands.size() == 1) continue;
    std::memcpy(bytes, &kInitialised, 8);
    w.block->mbarriers[shared_offset(address)] = {.expected = uint32_t(w.get(i.operands[1], lane)),
                                                  .agent = w.block->cluster->agents++};
  }
}

void expect_bytes(Warp& w, const Instruction& i, Mask mask) {
  for (const int lane : Lanes{mask}) {
    Barrier& barrier = mbarrier_at(w, i.space, i.operands[0], lane);
    barrier.bytes += w.get(i.operands[1], lane);
    advance(barrier);
  }
}

// The third operand is a count of arrivals, or with `mode` of bytes. The state is the phase.
void arrive(Warp& w, const Instruction& i, Mask mask) {
  for (const int lane : Lanes{mask}) {
    Barrier& barrier = mbarrier_at(w, i.space, i.operands[1], lane);
    const uint32_t given = i.operands.size() > 2 ? w.get(i.operands[2], lane) : 1;
    w.set(i.operands[0], lane, barrier.phase);
    w.release(barrier.gathered, 1U << lane);
    barrier.bytes += i.mode ? given : 0;
    barrier.arrived += i.mode ? 1 : given;
    if (barrier.arrived > barrier.expected) w.fail(lane, "more arrivals than the mbarrier expects");
    advance(barrier);
  }
}

// try_wait may block, and here always does, so that a wait in vain is seen as a deadlock.
void wait_for_phase(Warp& w, const Instruction& i, Mask mask) {
  Mask waiting = 0;
  const Barrier* joined = nullptr;
  for (const int lane : Lanes{mask}) {
    const Barrier& barrier = mbarrier_at(w, i.space, i.operands[1], lane);
    const bool over = (barrier.phase ^ w.get(i.operands[2], lane)) & 1;
    if (over && joined != &barrier) w.clock.join((joined = &barrier)->released);
    waiting |= Mask{!over} << lane;
    w.set(i.operands[0], lane, over);
  }
  if (waiting && i.mode) w.park(waiting);
}

void mbarrier(Decoder& d) {
  Instruction& i = d.instruction;
  i.space = d.space();
  d.need({"b64"});
  d.allow({"cta", "cluster", "release", "acquire"});
  const int step = d.choose({"arrive", "try_wait", "test_wait", "init", "inval", "expect_tx"});
  if (step < 0) d.refuse();
  i.run = std::array{
      arrive, wait_for_phase, wait_for_phase, initialise, initialise, expect_bytes}[step];
  i.mode = step == 0 ? d.has("expect_tx") : step == 1;
  if (i.run == wait_for_phase) d.allow({"parity"});
  if (step <= 2) d.out(0);
  d.address();
  while (d.more()) d.in(0);
}

}  // namespace

void store_async(Decoder& d) {
  Instruction& i = d.instruction;
  d.need({"mbarrier::complete_tx::bytes", "f32"});
  i.space = d.space();
  d.address();
  i.count = d.list(4);
  d.need({concat("v", i.count)});
  d.address();
  i.run = send;
}

const Opcodes kCopies{{"cp", copy_async}, {"mbarrier", mbarrier}};

}  // namespace emulator
