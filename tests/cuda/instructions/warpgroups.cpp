// wgmma. Each warp computes its 16 rows at once, but the operands in shared memory
// count as being read, and the sums as being written, until the wait.
#include "instructions/tiles.h"

namespace emulator {
namespace {

// "Matrix Descriptor Format" and "Canonical Layouts" in the PTX ISA.
struct Descriptor {
  Descriptor(Warp& w, uint64_t bits)
      : start(field(bits, 0)),
        leading(field(bits, 16)),
        stride(field(bits, 32)),
        pitch(std::array{16, 128, 64, 32}[bits >> 62]) {
    if (bits >> 49 & 7) w.fail(0, "the emulator does not know descriptors with a base offset");
    if (turn(start) != 0) {
      w.fail(0, "the matrix at shared address ", start, " has a ", pitch,
             "-byte swizzle, whose pattern must start at a multiple of ", 8 * pitch);
    }
  }

  static uint32_t field(uint64_t bits, int first) { return (bits >> first & 0x3fff) << 4; }

  // A swizzle flips the number of a 16-byte chunk by the bits of its address from the seventh up.
  uint32_t turn(uint32_t address) const { return (address >> 7) % (pitch / 16) << 4; }

  // Of the first or the second eight elements of a row.
  uint32_t address(uint32_t row, uint32_t half) const {
    const uint32_t plain =
        start + row / 8 * stride + row % 8 * pitch + half * (pitch == 16 ? leading : 16);
    return plain ^ turn(plain);
  }

  // Of eight rows at one depth, in a matrix whose rows lie side by side.
  uint32_t transposed_address(uint32_t row, uint32_t k) const {
    const uint32_t plain = start + row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128;
    return plain ^ turn(plain);
  }

  uint32_t start, leading, stride, pitch;
};

template <class H>
void read_eight(Warp& w, uint32_t address, float* to) {
  const Access access{Access::Product, 16, 16, {w.warpgroup_agent(), w.pending.committed + 1}};
  widen_eight<H>(w.reach(Space::Shared, address + (w.block->rank << kRankShift), 0, access), to);
}

template <class H>
void read_row(Warp& w, const Descriptor& matrix, uint32_t row, float* to) {
  for (const uint32_t half : {0, 1}) read_eight<H>(w, matrix.address(row, half), to + 8 * half);
}

template <class H, bool Transposed>
void read_right(Warp& w, const Descriptor& matrix, uint32_t first, Right& b) {
  if constexpr (Transposed) {
    if (matrix.pitch != 128) w.fail(0, "the emulator transposes only with a 128-byte swizzle");
    for (uint32_t k = 0; k < 16; ++k) read_eight<H>(w, matrix.transposed_address(first, k), b[k]);
  } else {
    for (uint32_t column = 0; column < 8; ++column) {
      float row[16];
      read_row<H>(w, matrix, first + column, row);
      for (int k = 0; k < 16; ++k) b[k][column] = row[k];
    }
  }
}

std::span<Warp> warpgroup(Warp& w) {
  const uint32_t first = w.index / 4 * 4;
  if (first + 4 > w.block->warps.size()) w.fail(0, "its warpgroup has fewer than four warps");
  return w.block->warps.subspan(first, 4);
}

// The operands are `count` sums, A, B's descriptor, and whether to add. `mode` negates.
// A is a descriptor, or is `Held` in four registers.
template <class H, bool Held, bool Transposed>
void run_product(Warp& w, const Instruction& i, Mask mask) {
  if (!whole_warp(w, mask)) return;
  warpgroup(w);
  Pending& pending = w.pending;
  for (const Operand& sum : std::span(i.operands).first(i.count)) {
    Pending::Register& state = pending.registers[sum.row];
    if (pending.fences == 0 || state.fences == pending.fences) {
      w.fail(0, "there is no wgmma.fence between the last use of its accumulators and this");
    }
    state.group = pending.committed + 1;
  }
  const Operand* rest = &i.operands[i.count + (Held ? 4 : 1)];
  const Descriptor right(w, w.uniform(rest[0], mask));
  const bool adds = std::is_same_v<H, E4m3Bytes<1>> || w.uniform(rest[1], mask);
  Left a;
  if constexpr (Held) {
    read_left<H>(w, &i.operands[i.count], a);
  } else {
    const Descriptor left(w, w.uniform(i.operands[i.count], mask));
    for (uint32_t row = 0; row < 16; ++row) read_row<H>(w, left, w.index % 4 * 16 + row, a[row]);
  }
  for (auto& row : a) {
    for (float& x : row) x = i.mode ? -x : x;
  }
  for (uint32_t tile = 0; tile < i.count / 4; ++tile) {
    Right b;
    read_right<H, Transposed>(w, right, 8 * tile, b);
    const Operand* sums = &i.operands[4 * tile];
    multiply(w, a, b, adds ? sums : nullptr, sums);
  }
  if constexpr (std::is_same_v<H, E4m3Bytes<0>>) run_product<E4m3Bytes<1>, Held, false>(w, i, mask);
}

void product(Decoder& d) {
  Instruction& i = d.instruction;
  i.is_product = true;
  i.count = d.list(4);
  if (i.count % 4 != 0) d.refuse();
  const bool is_e4m3 = d.has("e4m3") && d.has("e4m3");
  d.need({concat("m64n", 2 * i.count, is_e4m3 ? "k32" : "k16"), "f32"});
  const Type type = is_e4m3 ? Type{} : d.type();
  if (!is_e4m3 && d.type().kind != type.kind) d.refuse();
  const bool held = d.peek().kind == Argument::List;
  if (!held) d.in(8);
  if (held && d.list(4) != 4) d.refuse();
  d.in(8);
  d.in(4);
  i.mode = d.immediate() != d.immediate();
  if (is_e4m3) {
    i.run = held ? run_product<E4m3Bytes<0>, true, false> : run_product<E4m3Bytes<0>, false, false>;
    return;
  }
  if (!held && d.immediate()) fail("the emulator does not know wgmma with A transposed");
  const bool transposed = d.immediate();
  if (transposed && !held) fail("the emulator transposes B only where A is in registers");
  with_half(d, type, [&]<class H>(H) {
    i.run = transposed ? run_product<H, true, true>
            : held     ? run_product<H, true, false>
                       : run_product<H, false, false>;
  });
}

void fence(Warp& w, const Instruction&, Mask mask) { w.pending.fences += whole_warp(w, mask); }

void commit(Warp& w, const Instruction&, Mask mask) { w.pending.committed += whole_warp(w, mask); }

// A group belongs to the warpgroup, so it is over only when all four warps have issued it.
void wait(Warp& w, const Instruction& i, Mask mask) {
  if (!whole_warp(w, mask) || w.pending.committed <= i.count) return;
  const uint32_t group = w.pending.committed - i.count;
  for (const Warp& other : warpgroup(w)) {
    if (other.pending.committed < group) return w.park(mask);
  }
  w.pending.completed = std::max(w.pending.completed, group);
  w.clock.learn({w.warpgroup_agent(), group});
}

void decode_wgmma(Decoder& d) {
  d.need({"sync", "aligned"});
  if (d.has("mma_async")) return product(d);
  const int step = d.choose({"fence", "commit_group", "wait_group"});
  if (step < 0) d.refuse();
  if (step == 2) d.instruction.count = d.immediate();
  d.instruction.run = std::array{fence, commit, wait}[step];
}

// It moves registers between warpgroups, and there is no limit on them here.
void set_register_limit(Decoder& d) {
  d.need({"sync", "aligned", "u32"});
  d.allow({"inc", "dec"});
  d.immediate();
  d.instruction.run = [](Warp& w, const Instruction&, Mask mask) { whole_warp(w, mask); };
}

}  // namespace

// PTX copies registers freely, and ptxas gives the copies one home. So a move is no use of a sum,
// but passes its state on.
void watch_accumulators(Warp& w, const Instruction& i, Mask mask) {
  if (i.is_product) return;
  Pending& pending = w.pending;
  const auto state = [&](const Operand& o) -> auto& { return pending.registers[o.row]; };
  const auto busy = [&](const Operand& o) { return state(o).group > pending.completed; };
  if (i.is_move && (busy(i.operands[1]) || !busy(i.operands[0]))) {
    state(i.operands[0]) = i.mode ? Pending::Register{} : state(i.operands[1]);  // A literal.
    return;
  }
  for (const Operand& operand : i.operands) {
    if (busy(operand)) {
      w.fail(*Lanes{mask}, "it touches an accumulator of a wgmma that has not been waited for");
    }
    state(operand).fences = pending.fences;
  }
}

const Opcodes kWarpgroups{{"wgmma", decode_wgmma}, {"setmaxnreg", set_register_limit}};

}  // namespace emulator
