// Moves between registers, loads, stores, atomics and conversions of addresses.
#include <cstring>

#include "instructions/lanewise.h"

namespace emulator {
namespace {

// `size` is that of a part. The whole is the first operand of a pack, and the last of an unpack.
void pack(Warp& w, const Instruction& i, Mask mask) {
  for (const int lane : Lanes{mask}) {
    uint64_t whole = 0;
    for (uint32_t n = 0; n < i.count; ++n) {
      whole |= _bzhi_u64(w.get(i.operands[1 + n], lane), 8 * i.size) << 8 * i.size * n;
    }
    w.set(i.operands[0], lane, whole);
  }
}

void unpack(Warp& w, const Instruction& i, Mask mask) {
  for (const int lane : Lanes{mask}) {
    const uint64_t whole = w.get(i.operands[i.count], lane);
    for (uint32_t n = 0; n < i.count; ++n) w.set(i.operands[n], lane, whole >> 8 * i.size * n);
  }
}

void move(Decoder& d) {
  Instruction& i = d.instruction;
  const Type type = d.type();
  const bool unpacks = d.peek().names.size() > 1, packs = d.peek(1).names.size() > 1;
  if (unpacks || packs) {
    if (packs) d.out(type.width());
    i.count = d.list(4);
    if (unpacks) d.in(type.width());
    i.size = type.bytes / i.count;
    i.run = packs ? pack : unpack;
    return;
  }
  d.list(type.width());
  i.mode = std::isdigit(d.peek().names[0][0]) != 0;  // for watch_accumulators
  d.list(type.width());
  i.is_move = true;
  i.run = [](Warp& w, const Instruction& i, Mask mask) {
    if (i.operands[0].row == i.operands[1].row) return;
    w.write(i.operands[0], w.lanes<void>(i.operands[1]), mask);
  };
}

void select(Decoder& d) {
  const auto of = [&]<class T>(T) {
    lanewise(d, [](T a, T b, bool first) { return first ? a : b; });
  };
  d.type().bytes == 8 ? of(uint64_t{}) : of(uint32_t{});
}

// `mode` is the kind of access. The address comes last in a load, and first in a store.
template <class T>
void load(Warp& w, const Instruction& i, Mask mask) {
  const Access access{Access::Kind(i.mode), uint32_t(sizeof(T) * i.count)};
  const auto from = w.reach_all(i.space, i.operands[i.count], mask, access);
  for (uint32_t n = 0; n < i.count; ++n) {
    const auto fill = [&](auto* to) {
      for (const int lane : Lanes{mask}) to[lane] = reinterpret_cast<const T*>(from[lane])[n];
    };
    const Operand to = i.operands[n];
    to.width == 8 ? fill(w.lanes<uint64_t>(to)) : fill(w.lanes<uint32_t>(to));
  }
}

template <class T>
void store(Warp& w, const Instruction& i, Mask mask) {
  const Access access{Access::Write, uint32_t(sizeof(T) * i.count)};
  for (const int lane : Lanes{mask}) {
    std::byte* to = w.reach(i.space, w.address(i.operands[0], lane), lane, access);
    for (uint32_t n = 0; n < i.count; ++n) {
      const T value = w.get(i.operands[1 + n], lane);
      std::memcpy(to + n * sizeof(T), &value, sizeof(T));
    }
  }
}

// Global memory is always coherent here, since one thread runs everything.
void allow_ordering(Decoder& d) {
  d.allow({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"});
  d.allow({"cta", "cluster", "gpu", "sys"});
}

void transfer(Decoder& d) {
  Instruction& i = d.instruction;
  const bool loads = d.opcode == "ld";
  i.space = d.space();
  i.mode = loads && d.has("nc") ? Access::Constant : Access::Read;
  allow_ordering(d);
  d.allow({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::no_allocate", "L1::evict_first",
           "L1::evict_last", "L2::64B", "L2::128B", "L2::256B"});
  const uint32_t count = d.has("v4") ? 4 : d.has("v2") ? 2 : 1;
  if (!loads) d.address();
  i.count = d.list(0);
  if (loads) d.address();
  if (d.has("L2::cache_hint")) d.in(8);
  if (i.count != count) d.refuse();
  Type type = d.type();
  if (type.is_float()) type.kind = Type::Bits;
  with_integer<1>(d, type, [&]<class T>(T) { i.run = loads ? load<T> : store<T>; });
}

enum Update { Add, Increment, Decrement, Least, Greatest, And, Or, Xor, Exchange, CompareAndSwap };

// The operands are the result, which `red` lacks, the address and one or two values.
template <class T>
void update(Warp& w, const Instruction& i, Mask mask) {
  const Operand* at = &i.operands[i.count];
  for (const int lane : Lanes{mask}) {
    T& x = *reinterpret_cast<T*>(
        w.reach(i.space, w.address(at[0], lane), lane, {Access::Atomic, sizeof(T)}));
    const T old = x, a = w.get(at[1], lane), b = w.get(i.operands.back(), lane);
    x = std::array<T, 10>{T(old + a),
                          T(old >= a ? 0 : old + 1),
                          T(old == 0 || old > a ? a : old - 1),
                          std::min(old, a),
                          std::max(old, a),
                          T(old & a),
                          T(old | a),
                          T(old ^ a),
                          a,
                          old == a ? b : old}[i.mode];
    if (i.count) w.set(i.operands[0], lane, old);
  }
}

void atomic(Decoder& d) {
  Instruction& i = d.instruction;
  i.space = d.space();
  allow_ordering(d);
  const int kind = d.choose({"add", "inc", "dec", "min", "max", "and", "or", "xor", "exch", "cas"});
  if (kind < 0) d.refuse();
  const Type type = d.type();
  i.mode = kind;
  i.count = d.opcode == "atom";
  if (i.count) d.out(type.width());
  d.address();
  d.in(type.width());
  if (kind == CompareAndSwap) d.in(type.width());
  with_integer<4>(d, type, [&]<class T>(T) { i.run = update<T>; });
}

void convert_address(Decoder& d) {
  d.instruction.mode = d.has("to");
  d.instruction.space = d.space();
  d.need({"u64"});
  d.out(8);
  d.in(8);
  d.instruction.run = [](Warp& w, const Instruction& i, Mask mask) {
    const uint64_t shift = i.mode ? -window(i.space) : window(i.space);
    for (const int lane : Lanes{mask})
      w.set(i.operands[0], lane, w.get(i.operands[1], lane) + shift);
  };
}

void map_address(Decoder& d) {
  d.allow({"shared::cluster"});
  const uint32_t width = d.type().width();
  d.out(width);
  d.in(width);
  d.in(4);
  d.instruction.run = [](Warp& w, const Instruction& i, Mask mask) {
    for (const int lane : Lanes{mask}) {
      const uint64_t address = w.get(i.operands[1], lane), rank = w.get(i.operands[2], lane);
      const uint64_t base = address / kWindowBytes * kWindowBytes;
      w.set(i.operands[0], lane, base + uint32_t(rank << kRankShift) + shared_offset(address));
    }
  };
}

void create_policy(Decoder& d) {
  d.need({"fractional", "b64"});
  d.allow({"L2::evict_first", "L2::evict_last", "L2::evict_normal"});
  lanewise(d, [] { return uint64_t{0}; });
}

void prefetch(Decoder& d) {
  d.allow({"global", "tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal"});
  d.address();
  d.instruction.run = [](Warp&, const Instruction&, Mask) {};
}

void trap(Decoder& d) {
  d.instruction.run = [](Warp& w, const Instruction&, Mask mask) {
    w.fail(*Lanes{mask}, "it traps");
  };
}

}  // namespace

const Opcodes kMoves{
    {"mov", move},
    {"selp", select},
    {"ld", transfer},
    {"st", [](Decoder& d) { d.has("async") ? store_async(d) : transfer(d); }},
    {"atom", atomic},
    {"red", atomic},
    {"cvta", convert_address},
    {"mapa", map_address},
    {"createpolicy", create_policy},
    {"prefetch", prefetch},
    {"trap", trap},
};

}  // namespace emulator
