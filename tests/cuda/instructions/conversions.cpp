// cvt, between any two of integers, floats and 16-bit floats.
#include <limits>

#include "instructions/lanewise.h"

namespace emulator {
namespace {

template <class To, class From>
To saturate(From x) {
  using Limits = std::numeric_limits<To>;
  if (x != x) return sizeof(To) == 8 || sizeof(From) == 8 ? To(1) << (8 * sizeof(To) - 1) : 0;
  x = std::nearbyint(x);
  return x <= From(Limits::min())   ? Limits::min()
         : x >= From(Limits::max()) ? Limits::max()
                                    : To(x);
}

void to_integer(Decoder& d, Type to, Type from) {
  with_integer<1>(d, to, [&]<class To>(To) {
    if (!from.is_float()) {
      return with_integer<1>(d, from,
                             [&]<class From>(From) { lanewise(d, [](From x) { return To(x); }); });
    }
    with_float(d, from,
               [&]<class From>(From) { lanewise(d, [](From x) { return saturate<To>(x); }); });
  });
  if (!from.is_float()) return;
  d.allow({"sat"});  // It always does.
  set_rounding(d, d.choose({"rni", "rmi", "rpi", "rzi"}));
}

void to_float(Decoder& d, Type to, Type from) {
  const int whole = d.choose({"rni", "rmi", "rpi", "rzi"});
  with_float(d, to, [&]<class To>(To) {
    const auto cast = [&]<class From>(From) { lanewise(d, [](From x) { return To(x); }); };
    if (whole >= 0) return lanewise(d, [](To x) { return std::nearbyint(x); });
    if (!from.is_float()) return with_integer<1>(d, from, cast);
    if (from.kind == Type::Float) return with_float(d, from, cast);
    with_half(d, from,
              [&]<class H>(H) { lanewise(d, [](uint16_t x) { return To(H::widen(x)); }); });
  });
  set_rounding(d, whole >= 0 ? whole : d.choose({"rn", "rm", "rp", "rz"}));
}

void to_half(Decoder& d, Type to, Type from) {
  d.need({"rn"});
  with_half(d, to, [&]<class H>(H) {
    if (to.bytes == 4) {
      return lanewise(d, [](float high, float low) {
        return uint32_t{H::narrow(high)} << 16 | H::narrow(low);
      });
    }
    const auto cast = [&]<class From>(From) {
      lanewise(d, [](From x) { return H::narrow(sticky(x)); });
    };
    from.is_float() ? with_float(d, from, cast) : with_integer(d, from, cast);
  });
}

void convert(Decoder& d) {
  if (d.has("e4m3x2")) {
    d.need({"rn", "satfinite", "f32"});
    return lanewise(d, [](float high, float low) {
      return uint16_t(E4m3::narrow(high) << 8 | E4m3::narrow(low));
    });
  }
  const Type to = d.type(), from = d.type();
  (!to.is_float() ? to_integer : to.kind == Type::Float ? to_float : to_half)(d, to, from);
}

}  // namespace

const Opcodes kConversions{{"cvt", convert}};

}  // namespace emulator
