//! The user that a program runs as, from the measured `/etc/passwd` and `/etc/group`.

use std::io;

use rustix::process::{Gid, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct User {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
    pub(super) home: String,
}

/// What root keeps: enough for a server to set up its workers, and nothing that reaches the host.
const KEPT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::NET_BIND_SERVICE);

impl User {
    /// Whoever runs the conclave.
    pub(super) fn current() -> Self {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        Self { uid, gid, groups: Vec::new(), home: "/tmp".into() }
    }

    /// `wanted` is `USER` or `USER:GROUP`, each a name or a number.
    pub(super) fn find(wanted: &str, passwd: &str, group: &str) -> Option<Self> {
        let rows = |text| str::lines(text).map(|line| line.split(':').collect::<Vec<_>>());
        let row = |text, word: &str| {
            rows(text).find(|row| row.len() > 3 && (row[0] == word || row[2] == word))
        };
        let number = |word: &str| word.parse().ok().filter(|&number| number != u32::MAX);
        let (user, named_group) =
            wanted.split_once(':').map_or((wanted, None), |(a, b)| (a, Some(b)));
        let entry = row(passwd, user);
        let uid = number(entry.as_ref().map_or(user, |entry| entry[2]))?;
        let gid = match (named_group, &entry) {
            (Some(word), _) => number(row(group, word).map_or(word, |entry| entry[2]))?,
            (None, Some(entry)) => number(entry[3])?,
            (None, None) => uid,
        };
        let name = entry.as_ref().map(|entry| entry[0]);
        let joined =
            rows(group).filter(|row| row.len() > 3 && row[3].split(',').any(|it| Some(it) == name));
        let home = entry.as_ref().and_then(|entry| entry.get(5)).unwrap_or(&"/tmp");
        Some(Self {
            uid,
            gid,
            groups: joined.filter_map(|row| number(row[2])).collect(),
            home: (*home).into(),
        })
    }

    pub(super) fn ids(&self) -> (u32, u32) {
        (self.uid, self.gid)
    }

    /// For good. The process must have one thread.
    pub(super) fn assume(&self) -> io::Result<()> {
        let kept = if self.uid == 0 { KEPT } else { CapabilitySet::empty() };
        let kept = kept & rustix::thread::capabilities(None)?.permitted;
        for one in (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            match (!kept.contains(one))
                .then(|| rustix::thread::remove_capability_from_bounding_set(one))
            {
                // This kernel has no more.
                Some(Err(rustix::io::Errno::INVAL)) => break,
                dropped => dropped.transpose()?,
            };
        }
        rustix::thread::clear_ambient_capability_set()?;
        let groups: Vec<_> = self.groups.iter().copied().map(Gid::from_raw).collect();
        let set = rustix::thread::set_thread_groups(&groups);
        // In a user namespace of one user, groups cannot change.
        if self.ids() != Self::current().ids() {
            set?;
            let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
            rustix::thread::set_thread_res_gid(gid, gid, gid)?;
            rustix::thread::set_thread_res_uid(uid, uid, uid)?;
        }
        let inheritable = CapabilitySet::empty();
        Ok(set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable },
        )?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_a_name_or_a_number_with_an_optional_group() {
        let passwd = "broken\nroot:x:0:0::/root:/bin/sh\nwww:x:33:34::/var/www:/bin/false\n";
        let find = |wanted| User::find(wanted, passwd, "ssl:x:7:other,www\nshort:x\n");
        let www = User { uid: 33, gid: 34, groups: vec![7], home: "/var/www".into() };
        assert!(find("www") == Some(www.clone()) && find("33") == Some(www));
        let ids = ["www:ssl", "www:9", "1000", "nobody", "www:none", "4294967295"]
            .map(|it| Some(find(it)?.ids()));
        assert_eq!(ids, [Some((33, 7)), Some((33, 9)), Some((1000, 1000)), None, None, None]);
    }
}
