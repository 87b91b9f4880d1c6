// A warp's matrix instructions. A register of the warp is an 8 x 8 matrix of 16 bits, row by row.
#include <bit>
#include <cstring>

#include "instructions/tiles.h"

namespace emulator {
namespace {

using Matrix = uint16_t[8][8];

void transpose(Matrix& m) {
  for (int row = 0; row < 8; ++row) {
    for (int column = 0; column < row; ++column) std::swap(m[row][column], m[column][row]);
  }
}

// Lanes 8n to 8n + 7 give the rows of matrix n. `mode` transposes.
void load(Warp& w, const Instruction& i, Mask mask) {
  if (!whole_warp(w, mask)) return;
  Matrix matrices[4];
  for (uint32_t lane = 0; lane < 8 * i.count; ++lane) {
    const uint64_t address = w.address(i.operands[i.count], lane);
    std::memcpy(matrices[lane / 8][lane % 8], w.reach(i.space, address, lane, {Access::Read, 16}),
                16);
  }
  for (uint32_t n = 0; n < i.count; ++n) {
    if (i.mode) transpose(matrices[n]);
    w.write(i.operands[n], matrices[n], mask);
  }
}

void store(Warp& w, const Instruction& i, Mask mask) {
  if (!whole_warp(w, mask)) return;
  for (uint32_t n = 0; n < i.count; ++n) {
    Matrix matrix;
    std::memcpy(matrix, w.lanes<void>(i.operands[1 + n]), sizeof(matrix));
    if (i.mode) transpose(matrix);
    for (uint32_t lane = 8 * n; lane < 8 * n + 8; ++lane) {
      const uint64_t address = w.address(i.operands[0], lane);
      std::memcpy(w.reach(i.space, address, lane, {Access::Write, 16}), matrix[lane % 8], 16);
    }
  }
}

void transfer(Decoder& d) {
  Instruction& i = d.instruction;
  const bool loads = d.opcode == "ldmatrix";
  d.need({"sync", "aligned", "m8n8", "b16"});
  i.space = d.space();
  i.mode = d.has("trans");
  if (!loads) d.address();
  i.count = d.list(4);
  if (loads) d.address();
  if (i.count > 4 || !d.has(concat("x", i.count))) d.refuse();
  i.run = loads ? load : store;
}

// The operands are D, the quarters of A in column-major order, the halves of B transposed, and C.
template <class H>
void read_operands(Warp& w, const Instruction& i, Left& a, Right& b) {
  read_left<H>(w, &i.operands[4], a);
  for (int n = 0; n < 2; ++n) {
    Matrix half;
    std::memcpy(half, w.lanes<void>(i.operands[8 + n]), sizeof(half));
    transpose(half);
    for (int k = 0; k < 8; ++k) widen_eight<H>(half[k], b[8 * n + k]);
  }
}

// It has a type for each product of depth 16.
template <class... H>
void run_product(Warp& w, const Instruction& i, Mask mask) {
  if (!whole_warp(w, mask)) return;
  Left a[sizeof...(H)];
  Right b[sizeof...(H)];
  size_t n = 0;
  ((read_operands<H>(w, i, a[n], b[n]), ++n), ...);
  for (n = 0; n < sizeof...(H); ++n)
    multiply(w, a[n], b[n], &i.operands[n ? 0 : 10], &i.operands[0]);
}

// The same with a depth of 8. A register has one number, whose last 13 bits are ignored. As on the
// card, the sum is rounded toward zero, which float32's accuracy has to withstand.
void run_tf32_product(Warp& w, const Instruction& i, Mask mask) {
  if (!whole_warp(w, mask)) return;
  const auto number = [&](int operand, int lane) -> double {
    return std::bit_cast<float>(w.lanes<uint32_t>(i.operands[operand])[lane] & 0xffffe000);
  };
  float results[4][32];
  for (int n = 0; n < 4; ++n) {
    for (int lane = 0; lane < 32; ++lane) {
      double sum = w.lanes<float>(i.operands[10 + n])[lane];
      for (int k = 0; k < 8; ++k) {
        sum += number(4 + k / 4 * 2 + n / 2, lane / 4 * 4 + k % 4) *
               number(8 + k / 4, (lane % 4 * 2 + n % 2) * 4 + k % 4);
      }
      results[n][lane] = std::bit_cast<double>(std::bit_cast<uint64_t>(sum) >> 29 << 29);
    }
  }
  for (int n = 0; n < 4; ++n) w.write(i.operands[n], results[n], kAllLanes);
}

void product(Decoder& d) {
  d.need({"sync", "aligned", "row", "col", "f32", "f32"});
  for (const uint32_t count : {4, 4, 2, 4}) {
    if (d.list(4) != count) d.refuse();
  }
  if (d.has("m16n8k8")) {
    d.need({"tf32", "tf32"});
    d.instruction.run = run_tf32_product;
    return;
  }
  if (d.has("m16n8k32")) {
    d.need({"e4m3", "e4m3"});
    d.instruction.run = run_product<E4m3Bytes<0>, E4m3Bytes<1>>;
    return;
  }
  d.need({"m16n8k16"});
  const Type type = d.type();
  if (d.type().kind != type.kind) d.refuse();
  with_half(d, type, [&]<class H>(H) { d.instruction.run = run_product<H>; });
}

}  // namespace

const Opcodes kMatrices{{"ldmatrix", transfer}, {"stmatrix", transfer}, {"mma", product}};

}  // namespace emulator
