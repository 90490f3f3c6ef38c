//! What each platform will say of an image, and the identities that follow.

use secret::Digest;
use serde_json::{Value, json};
use tee::tpm::Pcrs;
use tee::{Build, Claims, PlatformKind, Root, Rule};

use crate::registers::Registers;
use crate::{Firmware, Image, Shape, Unfit, snp, unfit};

#[derive(Debug)]
pub struct Prediction {
    /// Of the executable and the manifest. Without it there are no identities.
    build: Option<Digest>,
    tpm: Result<Registers, Unfit>,
    tdx: Result<([Vec<u8>; 2], Registers), Unfit>,
    snp: Result<Vec<(Shape, Vec<u8>)>, Unfit>,
    rules: Vec<Rule>,
}

impl Prediction {
    pub fn new(
        image: &Image,
        firmware: Option<&Firmware>,
        shapes: &[Shape],
        build: Option<Digest>,
    ) -> Self {
        let tpm = firmware.map_or(Ok(()), Firmware::check_for_tpm);
        let firmware = || firmware.ok_or_else(|| Unfit("it takes --firmware".into()));
        let mrtd = firmware().and_then(Firmware::mrtd);
        let launch = firmware().and_then(|firmware| firmware.launch(snp::hashes(image)));
        let mut this = Self {
            build,
            tpm: tpm.map(|()| Registers::of_tpm(image)),
            tdx: mrtd.map(|mrtd| (mrtd, Registers::of_tdx(image))),
            snp: launch.map(|it| shapes.iter().map(|&shape| (shape, it.finish(shape))).collect()),
            rules: Vec::new(),
        };
        for (_, digest) in this.snp.clone().unwrap_or_default() {
            this.accept(PlatformKind::Snp, None, snp_machine(&digest));
        }
        this
    }

    /// Why the firmware does not do for a platform.
    pub fn refusal(&self, platform: PlatformKind) -> Option<Unfit> {
        match platform {
            PlatformKind::Tpm => self.tpm.clone().err(),
            PlatformKind::Tdx => self.tdx.clone().err(),
            PlatformKind::Snp => self.snp.clone().err(),
            _ => Some(Unfit("a VM runs on tdx, snp or tpm".into())),
        }
    }

    /// Takes what cannot be predicted from a VM that was seen: RTMR0, or a TPM's key and its
    /// firmware's PCRs. What that VM booted does not count.
    pub fn complete(&mut self, seen: &Claims) -> Result<(), Unfit> {
        let detail = |name| seen.details.iter().find(|it| it.0 == name).map(|it| it.1.clone());
        match seen.platform {
            PlatformKind::Tpm => {
                let pcrs = detail("pcrs").and_then(|pcrs| serde_json::from_value(pcrs).ok());
                self.complete_tpm(seen.root, pcrs.unwrap_or_default())
            }
            PlatformKind::Tdx => {
                let rtmr0 = detail("rtmr0").and_then(|it| hex::decode(it.as_str()?).ok());
                self.complete_tdx(&seen.measurement, &rtmr0.unwrap_or_default())
            }
            other => unfit(format!("it is from {other}; only tdx and tpm need evidence")),
        }
    }

    pub fn has_build(&self) -> bool {
        self.build.is_some()
    }

    /// Entries that concede nothing: no debug mode, no risk, and on TDX only current firmware.
    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// A platform that the firmware does not do for is `null`.
    pub fn to_json(&self) -> Value {
        let both = |values: &[Vec<u8>; 2]| values.each_ref().map(hex::encode);
        let identities = |platform| -> Vec<Digest> {
            let own = self.rules.iter().filter(|rule| rule.platform == platform);
            own.flat_map(|rule| rule.identity.to_vec()).collect()
        };
        let tpm = |it: &Registers| {
            json!({
                "pcr4": hex::encode(&it.kernel), "pcr9": both(&it.rest),
                "identity": identities(PlatformKind::Tpm),
            })
        };
        let tdx = |(mrtd, it): &(_, Registers)| {
            json!({
                "mrtd": both(mrtd), "rtmr1": hex::encode(&it.kernel), "rtmr2": both(&it.rest),
                "identity": identities(PlatformKind::Tdx),
            })
        };
        let shape = |(shape, digest): &(Shape, Vec<u8>)| {
            json!({
                "cpu_model": shape.model.to_string(), "cpus": shape.cpus,
                "measurement": hex::encode(digest),
                "identity": self.build.map(|it| Build::identity(&snp_machine(digest), &it)),
            })
        };
        json!({
            "build": self.build,
            "tpm": self.tpm.as_ref().ok().map(tpm),
            "tdx": self.tdx.as_ref().ok().map(tdx),
            "snp": self.snp.as_ref().ok().map(|all| all.iter().map(shape).collect::<Value>()),
        })
    }

    fn complete_tpm(&mut self, root: Option<Root>, mut pcrs: Pcrs) -> Result<(), Unfit> {
        let Registers { kernel, rest } = self.tpm.clone()?;
        let value = |bytes: &[u8]| Digest(std::array::from_fn(|at| bytes[at]));
        for rest in rest {
            pcrs.extend([(4, value(&kernel)), (9, value(&rest))]);
            self.accept(PlatformKind::Tpm, root, tee::tpm::identity(&pcrs));
        }
        Ok(())
    }

    pub(crate) fn complete_tdx(&mut self, mrtd: &[u8], rtmr0: &[u8]) -> Result<(), Unfit> {
        let (predicted, Registers { kernel, rest }) = self.tdx.clone()?;
        if !predicted.iter().any(|it| it == mrtd) {
            return unfit(format!(
                "its MRTD is {}, which is not this firmware's",
                hex::encode(mrtd)
            ));
        }
        for rest in rest {
            let (rtmrs, unset) = ([rtmr0, &kernel, &rest, &[0; 48]].concat(), &[0; 48]);
            self.accept(
                PlatformKind::Tdx,
                None,
                tee::intel::identity(mrtd, unset, &rtmrs, unset, 0),
            );
        }
        Ok(())
    }

    fn accept(&mut self, platform: PlatformKind, root: Option<Root>, machine: Digest) {
        let Some(identity) = self.build.map(|it| Build::identity(&machine, &it)) else { return };
        match self.rules.iter_mut().find(|rule| (rule.platform, rule.root) == (platform, root)) {
            Some(rule) if rule.identity.contains(&identity) => {}
            Some(rule) => rule.identity.0.push(identity),
            None => self.rules.push(Rule { root, ..Rule::new(platform, identity) }),
        }
    }
}

/// With no host data, at the most privileged level.
fn snp_machine(launch_digest: &[u8]) -> Digest {
    tee::amd::identity(launch_digest, &[0; 32], 0)
}
