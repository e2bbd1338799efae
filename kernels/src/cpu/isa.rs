//! The instruction sets, and the little that differs between them.

use std::fmt;

use rten_simd::{
    Isa, Simd,
    ops::{BitOps, IntOps, NumOps},
};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum InstructionSet {
    Avx512Vnni,
    Avx512,
    Avx2Vnni,
    Avx2,
    /// NEON on Arm, and whatever the compiler makes of 128-bit arrays elsewhere.
    Portable,
}

impl InstructionSet {
    /// Those that this machine has, fastest first. `Portable` is always there.
    pub fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512Vnni, x86::Avx512Vnni::detect().is_some()),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512, x86::Avx512::detect().is_some()),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx2Vnni, x86::Avx2Vnni::detect().is_some()),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx2, x86::Avx2::detect().is_some()),
            (Self::Portable, true),
        ];
        detected.into_iter().filter_map(|(set, present)| present.then_some(set)).collect()
    }

    /// Whether it multiplies bytes in one instruction. On the others, 8 bits are slower than 16.
    pub(super) fn multiplies_bytes(self) -> bool {
        matches!(self, Self::Avx512Vnni | Self::Avx2Vnni)
    }

    /// Whether this machine can add two more vectors in each cycle while its multipliers are full. AMD's can, and
    /// Intel's share two ports between both.
    pub(super) fn has_spare_adders(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Avx512Vnni {
            return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
        }
        false
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

pub type Floats<M> = <<M as Machine>::Isa as Isa>::F32;
pub type Ints<M> = <<M as Machine>::Isa as Isa>::I32;

/// A value of this type proves that the CPU has its instructions.
pub trait Machine: Copy + Send + Sync {
    type Isa: Isa;
    const LANES: usize = size_of::<Floats<Self>>() / size_of::<f32>();
    /// The width of a linear layer's tile: what fits in the registers at six rows, beside the operands.
    const TILE_VECTORS: usize;

    fn detect() -> Option<Self>;

    fn isa(self) -> Self::Isa;

    /// Calls `kernel` in a function compiled for these instructions. Only code that is inlined there gets them, so
    /// the closure and all that it calls are `#[inline(always)]`.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Adds to each lane of `sums` the two products of that lane's 16-bit halves in `a` and `b`.
    fn add_pair_products(self, sums: Ints<Self>, a: Ints<Self>, b: Ints<Self>) -> Ints<Self>;

    /// Adds to each lane of `sums` the four products of that lane's unsigned bytes in `a` and signed bytes in `b`.
    #[inline(always)]
    fn add_quad_products(self, sums: Ints<Self>, a: Ints<Self>, b: Ints<Self>) -> Ints<Self> {
        let (signed, unsigned) = (self.isa().i16(), self.isa().u16());
        let (a, b) = (a.reinterpret_cast(), b.reinterpret_cast());
        let (a_low, b_low) =
            (unsigned.and(a, unsigned.splat(0xff)), signed.shift_right::<8>(signed.shift_left::<8>(b)));
        let (a_high, b_high) = (unsigned.shift_right::<8>(a), signed.shift_right::<8>(b));
        let sums = self.add_pair_products(sums, a_low.reinterpret_cast(), b_low.reinterpret_cast());
        self.add_pair_products(sums, a_high.reinterpret_cast(), b_high.reinterpret_cast())
    }

    /// Asks for a cache line to be brought to L2. The address need not be valid.
    #[inline(always)]
    fn prefetch(self, address: *const f32) {
        self.isa().f32().prefetch(address);
    }
}

/// Evaluates `$body` with `$machine` bound to the [`Machine`] of a [`super::Cpu`].
macro_rules! with_machine {
    ($cpu:expr, |$machine:ident| $body:expr) => {{
        use $crate::cpu::isa::{self, InstructionSet};
        macro_rules! on {
            ($type:ty) => {{
                let $machine = <$type as isa::Machine>::detect().expect("`Cpu::new` checked the instruction set");
                $body
            }};
        }
        match $cpu.instruction_set() {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Vnni => on!(isa::x86::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => on!(isa::x86::Avx512),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2Vnni => on!(isa::x86::Avx2Vnni),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => on!(isa::x86::Avx2),
            _ => on!(isa::Portable),
        }
    }};
}
pub(super) use with_machine;

#[cfg(target_arch = "aarch64")]
type PortableIsa = rten_simd::isa::ArmNeonIsa;
#[cfg(not(target_arch = "aarch64"))]
type PortableIsa = rten_simd::isa::GenericIsa;

#[derive(Clone, Copy)]
pub struct Portable(PortableIsa);

impl Machine for Portable {
    type Isa = PortableIsa;
    const TILE_VECTORS: usize = if cfg!(target_arch = "aarch64") { 4 } else { 2 };

    fn detect() -> Option<Self> {
        Option::from(PortableIsa::new()).map(Self)
    }

    #[inline(always)]
    fn isa(self) -> Self::Isa {
        self.0
    }

    #[inline(never)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn add_pair_products(self, sums: Ints<Self>, a: Ints<Self>, b: Ints<Self>) -> Ints<Self> {
        let ops = self.0.i32();
        let low = |x| ops.shift_right::<16>(ops.shift_left::<16>(x));
        ops.mul_add(ops.shift_right::<16>(a), ops.shift_right::<16>(b), ops.mul_add(low(a), low(b), sums))
    }
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::{asm, x86_64::*};

    use rten_simd::isa::{Avx2Isa, Avx512Isa};

    use super::{Ints, Machine};

    macro_rules! machine {
        ($name:ident, $isa:ty, $vectors:literal, [$($feature:tt),*], $pairs:expr $(, $quads:expr)?) => {
            #[derive(Clone, Copy)]
            pub struct $name($isa);

            impl Machine for $name {
                type Isa = $isa;
                const TILE_VECTORS: usize = $vectors;

                fn detect() -> Option<Self> {
                    <$isa>::new().filter(|_| $(is_x86_feature_detected!($feature))&&*).map(Self)
                }

                #[inline(always)]
                fn isa(self) -> $isa {
                    self.0
                }

                #[inline(always)]
                fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
                    $(#[target_feature(enable = $feature)])*
                    #[inline(never)]
                    fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
                        kernel()
                    }
                    // SAFETY: only `detect` builds `self`, and it checked these same features.
                    unsafe { enabled(kernel) }
                }

                #[inline(always)]
                fn add_pair_products(self, sums: Ints<Self>, a: Ints<Self>, b: Ints<Self>) -> Ints<Self> {
                    // SAFETY: `detect` checked the features that the instructions need.
                    unsafe { $pairs(sums.0, a.0, b.0) }.into()
                }

                $(#[inline(always)]
                fn add_quad_products(self, sums: Ints<Self>, a: Ints<Self>, b: Ints<Self>) -> Ints<Self> {
                    // SAFETY: as for pairs.
                    unsafe { $quads(sums.0, a.0, b.0) }.into()
                })?

                #[inline(always)]
                fn prefetch(self, address: *const f32) {
                    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
                    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
                }
            }
        };
    }

    machine!(
        Avx512Vnni,
        Avx512Isa,
        4,
        ["avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512vnni"],
        dpwssd_512,
        _mm512_dpbusd_epi32
    );
    machine!(Avx512, Avx512Isa, 4, ["avx512f", "avx512vl", "avx512bw", "avx512dq"], madd_512);
    machine!(Avx2Vnni, Avx2Isa, 2, ["avx2", "fma", "avxvnni"], dpwssd_256, _mm256_dpbusd_avx_epi32);
    machine!(Avx2, Avx2Isa, 2, ["avx2", "fma"], madd_256);

    #[inline]
    #[target_feature(enable = "avx512bw")]
    fn madd_512(sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
        _mm512_add_epi32(sums, _mm512_madd_epi16(a, b))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn madd_256(sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
        _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))
    }

    // LLVM splits the intrinsics for `vpdpwssd` into a multiply and an add, which nearly halves the tile's speed.

    #[inline]
    #[target_feature(enable = "avx512vnni")]
    fn dpwssd_512(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: the instruction touches only these registers, and this function's feature provides it.
        unsafe {
            asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags))
        };
        sums
    }

    #[inline]
    #[target_feature(enable = "avxvnni")]
    fn dpwssd_256(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
        // SAFETY: the instruction touches only these registers, and this function's feature provides it.
        unsafe {
            asm!("{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b, options(pure, nomem, nostack, preserves_flags))
        };
        sums
    }
}
