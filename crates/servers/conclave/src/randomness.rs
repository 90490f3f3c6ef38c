//! Whether AWS-LC's generator has a source that the host cannot fix.
//!
//! The host can decide what the kernel's source returns, and can steer the timer behind AWS-LC's
//! jitter source. What remains is RDRAND, which AWS-LC leaves out in silence where it sees none.

use tee::PlatformKind;

/// All that decides whether AWS-LC uses RDRAND, and whether that helps.
#[derive(Clone, Copy, Debug, Default)]
struct Cpu {
    has_rdrand: bool,
    /// Only on AMD's.
    amd_family: Option<u32>,
    /// By `OPENSSL_ia32cap`.
    overridden: bool,
    repeats: bool,
}

/// AWS-LC does not use RDRAND on AMD's earlier families, and a hypervisor can claim any family.
const FIRST_AMD_FAMILY: u32 = 0x19;

/// Says why keys made on this machine would depend only on what its host controls.
pub fn check_randomness() -> Result<(), String> {
    Cpu::this().check().map_err(Into::into)
}

pub(crate) fn require(platform: PlatformKind) -> Result<(), String> {
    Cpu::this().require(platform)
}

impl Cpu {
    #[cfg(target_arch = "x86_64")]
    fn this() -> Self {
        use std::arch::x86_64::__cpuid;
        let (vendor, signature) = (__cpuid(0), __cpuid(1).eax);
        let vendor = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).concat();
        let family = match (signature >> 8) & 0xf {
            0xf => 0xf + ((signature >> 20) & 0xff),
            base => base,
        };
        Self {
            has_rdrand: is_x86_feature_detected!("rdrand"),
            amd_family: (vendor == b"AuthenticAMD").then_some(family),
            overridden: std::env::var_os("OPENSSL_ia32cap").is_some(),
            repeats: rdrand() == rdrand(),
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn this() -> Self {
        Self::default()
    }

    fn check(self) -> Result<(), &'static str> {
        Err(if !self.has_rdrand {
            "this CPU has no RDRAND, or the host masks it"
        } else if self.amd_family.is_some_and(|family| family < FIRST_AMD_FAMILY) {
            "this CPU shows itself as an AMD before Zen 3, whose RDRAND AWS-LC does not use"
        } else if self.overridden {
            "OPENSSL_ia32cap is set, which can hide RDRAND from AWS-LC"
        } else if self.repeats {
            "RDRAND fails, or repeats itself"
        } else {
            return Ok(());
        })
    }

    fn require(self, platform: PlatformKind) -> Result<(), String> {
        match self.check() {
            Err(cause) if platform != PlatformKind::Sim => Err(format!(
                "{cause}, so the host could predict keys; {platform} needs a CPU with RDRAND"
            )),
            _ => Ok(()),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn rdrand() -> Option<u64> {
    if !is_x86_feature_detected!("rdrand") {
        return None;
    }
    let mut value = 0;
    // SAFETY: the CPU has the instruction. Intel advises ten tries.
    let drawn = (0..10).any(|_| unsafe { std::arch::x86_64::_rdrand64_step(&mut value) } == 1);
    drawn.then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hardware_needs_an_rdrand_that_aws_lc_will_use_and_sim_does_not() {
        use PlatformKind::{Sgx, Sim, Snp, Tdx, Tpm};
        let sound = Cpu { has_rdrand: true, ..Cpu::default() };
        assert_eq!(sound.require(Tdx), Ok(()));
        assert_eq!(Cpu { amd_family: Some(0x19), ..sound }.require(Snp), Ok(()));
        for (cpu, cause) in [
            (Cpu { has_rdrand: false, ..sound }, "masks it"),
            (Cpu { amd_family: Some(0x17), ..sound }, "before Zen 3"),
            (Cpu { overridden: true, ..sound }, "OPENSSL_ia32cap"),
            (Cpu { repeats: true, ..sound }, "repeats"),
        ] {
            for platform in [Sgx, Tdx, Snp, Tpm] {
                assert!(cpu.require(platform).unwrap_err().contains(cause));
            }
            assert_eq!(cpu.require(Sim), Ok(()));
        }
    }

    #[test]
    fn the_cpu_is_read_as_the_kernel_reads_it() {
        let (cpu, info) = (Cpu::this(), std::fs::read_to_string("/proc/cpuinfo").unwrap());
        assert_eq!(cpu.has_rdrand, info.contains(" rdrand"));
        assert_eq!(cpu.amd_family.is_some(), info.contains("AuthenticAMD"));
        assert!(cpu.amd_family.is_none_or(|it| info.contains(&format!("cpu family\t: {it}\n"))));
        assert!(!(cpu.has_rdrand && cpu.repeats));
    }
}
