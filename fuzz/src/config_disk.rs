//! A VM's config disk, and what process 1 makes of the settings on it.

use boot::{ConfigDisk, Network, Role};
use notation::ConfigFile;

pub fn run(input: &[u8]) {
    let Ok(Some(disk)) = ConfigDisk::decode(input) else { return };
    assert_eq!(
        disk.encode().and_then(|it| ConfigDisk::decode(&it[..])).ok(),
        Some(Some(disk.clone()))
    );
    for role in [Role::Edge, Role::Provisioner, Role::Programs] {
        let Ok(tables) = disk.compose(role, Default::default()) else { continue };
        assert_eq!(tables.len(), 2);
        let platform = tables[&role.to_string()].get("platform");
        assert!(platform.is_none_or(|it| it.as_str() != Some("sim") && it.get("device").is_none()));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let disk = |text: &str| {
        let file = ConfigFile::new("f".as_ref(), format!("{text}\n[time]").as_bytes());
        let addresses = "192.0.2.5/24".parse().into_iter().collect();
        let disk = ConfigDisk::gather(&file, Network { addresses, ..Network::default() });
        let mut bytes = disk.expect("it is allowed").encode().expect("it is small");
        bytes.truncate(256);
        bytes
    };
    vec![
        disk("[edge]\nplatform = { kind = 'snp', cert = [] }"),
        disk("[provisioner]\nstore = { etcd = 'http://a' }"),
        disk("[[member]]\n[conclave]\nprovisioners = 'a:1'\nid = 'b'\nplatform = 'tpm'"),
    ]
}
