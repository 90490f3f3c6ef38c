//! The file shield's first half: in memory that only the cell can reach, lays out each member's
//! root and each volume. `root` then puts together one program's view of them.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clock::Clock;
use notation::Size;
use protocol::keys::{Address, Stub, openssl_config};
use rustix::mount::{MountFlags, UnmountFlags, mount};
use secret::{Digest, Secret};
use startup::archive::{Listing, Root};
use startup::{Kind, Name, Node, Plan, Program, Protection, SEARCH_PATH, SecretFile, Tree, Volume};

use super::entry::Launch;
use super::layout::{HostsFolder, mount_memory, under, unpack};
use super::root::{IN_MEMORY, Mount, SHOWN};
use super::user::User;
use crate::time::{self, Offset};
use crate::{Settings, context, network};

pub(super) struct Stage {
    top: PathBuf,
    plan: Arc<Plan>,
    launches: BTreeMap<Name, Launch>,
    offset: Offset,
    /// Volumes that are mounted, and wait for the fsserver; each with its user and group.
    pub(super) devices: Vec<(Volume, (u32, u32), OwnedFd)>,
    /// Members' sockets that wait for the keyserver; each with its user.
    pub(super) keyservers: Vec<(Name, u32, UnixListener)>,
}

const KEYSERVER: &str = "/.phoenix/keyserver";
const OPENSSL_CONF: &str = "/.phoenix/openssl.cnf";

impl Stage {
    pub(super) fn set(
        plan: Arc<Plan>,
        settings: Settings,
        (archive, digest): (File, Digest),
        clock: &Clock,
    ) -> io::Result<Self> {
        let (state, top) = (Path::new(&settings.state), Path::new(&settings.state).join("stage"));
        // First, so that the host cannot name anything that the shield mounts.
        let plain = settings.plain.iter().map(|(name, folder)| {
            let taken = HostsFolder::take(folder.as_ref());
            Ok((name, taken.map_err(context(format!("use the folder of the volume {name}")))?))
        });
        let mut plain: BTreeMap<_, _> = plain.collect::<io::Result<_>>()?;
        // Up to half of the machine's memory, as for any tmpfs.
        mount_memory(&top, "mode=700")?;
        let spool =
            File::options().read(true).write(true).create_new(true).open(top.join("spool"))?;
        fs::remove_file(top.join("spool"))?;
        let mut listing = Listing::unpack(archive, digest, Some(&plan.keys.image), spool)?;
        let offset = Offset::create(&top.join("clock"), clock)?;
        let (launches, devices, keyservers) = Default::default();
        let mut stage = Self { top, plan: plan.clone(), launches, offset, devices, keyservers };
        let differs = |name: &Name| {
            io::Error::other(format!(
                "the owner's file has {name}, and the host's does not have the same"
            ))
        };
        for program in &plan.programs {
            let root =
                listing.members.remove(&program.name).ok_or_else(|| differs(&program.name))?;
            let launch = stage.member(program, root, state);
            let launch = launch.map_err(context(format!("set {} up", program.name)))?;
            stage.launches.insert(program.name.clone(), launch);
        }
        for volume in &plan.volumes {
            let (tree, plain) = (listing.volumes.remove(&volume.name), plain.remove(&volume.name));
            if tree.is_some() != volume.protection.is_measured()
                || plain.is_some() != (volume.protection == Protection::Plain)
            {
                return Err(differs(&volume.name));
            }
            let set = stage.volume(volume, tree, plain);
            set.map_err(context(format!("mount the volume {}", volume.name)))?;
        }
        Ok(stage)
    }

    pub(super) fn add_stubs(&mut self, member: &Name, public_keys: Vec<(Name, Vec<u8>)>) {
        let stub = |(name, public_key)| {
            let stub = Stub { public_key, address: Address::new(KEYSERVER.as_ref()) };
            SecretFile { name, content: Secret::new(stub.to_pem().into_bytes()) }
        };
        if let Some(launch) = self.launches.get_mut(member) {
            launch.stubs = public_keys.into_iter().map(stub).collect();
        }
    }

    /// Once the fsserver answers. A volume that is still root's goes to its first member's user.
    pub(super) fn finish(self) -> io::Result<(BTreeMap<Name, Launch>, Offset)> {
        for volume in self.plan.volumes.iter().filter(|volume| volume.protection.is_encrypted()) {
            let (folder, (uid, gid)) = (self.folder_of(volume), self.owner_of(volume));
            if fs::metadata(&folder)?.uid() == 0 && uid != 0 {
                lchown(folder, Some(uid), Some(gid))?;
            }
        }
        Ok((self.launches, self.offset))
    }

    fn member(&mut self, program: &Program, root: Root, state: &Path) -> io::Result<Launch> {
        let Root { mut tree, program: path, env: images_env, workdir } = root;
        let (user, root) = (user_of(program, &tree)?, self.top.join("members").join(&program.name));
        let mut volumes: Vec<_> =
            self.plan.volumes.iter().filter(|it| program.volumes.contains(&it.name)).collect();
        // Outer ones first, so that the longest prefix wins.
        volumes.sort_by_key(|volume| &volume.path);
        make_room(&mut tree, program, &volumes).map_err(io::Error::other)?;
        let generated = [
            ("/etc/hosts", network::hosts(&self.plan.name, program).into_bytes()),
            ("/etc/nsswitch.conf", b"passwd: files\ngroup: files\nhosts: files\n".into()),
            ("/etc/ld.so.preload", b"/.phoenix/clock.so\n".into()),
            ("/.phoenix/clock.so", time::LIBRARY.into()),
            (OPENSSL_CONF, openssl_config(Listing::LIBRARY.as_ref())),
        ];
        generated.iter().for_each(|(path, _)| tree.remove(path.as_ref()));
        unpack(&tree, &root, None)?;
        let place = |path: &str| {
            tree.resolve(path.as_ref()).map(|it| under(&root, &it)).map_err(io::Error::other)
        };
        generated.iter().try_for_each(|(path, content)| fs::write(place(path)?, content))?;
        fs::hard_link(self.top.join("clock"), place("/.phoenix/clock")?)?;

        let usual = [("PATH", SEARCH_PATH), ("HOME", &user.home)];
        let mut env: BTreeMap<String, String> =
            usual.map(|(name, value)| (name.into(), value.into())).into();
        if tree.find(Listing::LIBRARY.as_ref()).is_some() {
            // The whole path may be longer than a socket's can be.
            rustix::process::chdir(place("/.phoenix")?)?;
            self.keyservers.push((
                program.name.clone(),
                user.ids().0,
                UnixListener::bind("keyserver")?,
            ));
            fs::set_permissions("keyserver", Permissions::from_mode(0o666))?;
            env.insert("OPENSSL_CONF".into(), OPENSSL_CONF.into());
        }
        env.extend(images_env.into_iter().chain(program.env.clone()));
        let mount = |volume: &&Volume| Mount {
            from: self.folder_of(volume).into(),
            to: volume.path.clone(),
            protection: volume.protection,
        };
        let own_folder = tree.find("/app".as_ref()).map_or("/", |_| "/app");
        Ok(Launch {
            program: path,
            command: program.command.clone(),
            env,
            workdir: program
                .workdir
                .clone()
                .or(workdir.map(PathBuf::from))
                .unwrap_or(own_folder.into()),
            user,
            mounts: volumes.iter().map(mount).collect(),
            root: root.into(),
            hidden: program.sees_machine.then(|| state.into()),
            secrets: program.secrets.clone(),
            stubs: Vec::new(),
        })
    }

    fn volume(
        &mut self,
        volume: &Volume,
        tree: Option<Tree>,
        plain: Option<HostsFolder>,
    ) -> io::Result<()> {
        let (folder, (uid, gid)) = (self.folder_of(volume), self.owner_of(volume));
        fs::create_dir_all(&folder)?;
        match (tree, plain) {
            (Some(tree), _) if volume.protection == Protection::Authenticated => {
                unpack(&tree, &folder, None)
            }
            (Some(tree), _) => {
                let Size(size) = volume.size.max(Size(1));
                mount_memory(&folder, &format!("mode=755,uid={uid},gid={gid},size={size}"))?;
                unpack(&tree, &folder, Some((uid, gid)))
            }
            (None, Some(plain)) => plain.attach(&folder, (uid, gid)),
            (None, None) => {
                let device = File::options().read(true).write(true).open("/dev/fuse");
                let device =
                    device.map_err(context("open /dev/fuse, which an encrypted volume needs"))?;
                let (fd, (user, group)) = (device.as_raw_fd(), User::current().ids());
                let options = format!(
                    "fd={fd},rootmode=40000,user_id={user},group_id={group},allow_other,default_permissions"
                );
                mount(
                    "phoenix",
                    &folder,
                    "fuse.phoenix",
                    MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME,
                    &*CString::new(options)?,
                )?;
                self.devices.push((volume.clone(), (uid, gid), device.into()));
                Ok(())
            }
        }
    }

    fn folder_of(&self, volume: &Volume) -> PathBuf {
        self.top.join("volumes").join(&volume.name)
    }

    fn owner_of(&self, volume: &Volume) -> (u32, u32) {
        let first =
            self.plan.programs.iter().find(|program| program.volumes.contains(&volume.name));
        first.map_or_else(
            || User::current().ids(),
            |program| self.launches[&program.name].user.ids(),
        )
    }
}

/// Writes out what the kernel has cached, which ends the fsserver's work on each.
pub(super) fn unmount(mut folders: Vec<PathBuf>) -> io::Result<()> {
    folders.sort();
    folders.dedup();
    folders.iter().try_for_each(|folder| {
        rustix::fs::syncfs(File::open(folder)?)?;
        Ok(rustix::mount::unmount(folder, UnmountFlags::DETACH)?)
    })
}

fn user_of(program: &Program, tree: &Tree) -> io::Result<User> {
    let Some(wanted) = &program.user else { return Ok(User::current()) };
    let [passwd, group] = ["/etc/passwd", "/etc/group"].map(|path| {
        let mut bytes = Vec::new();
        if let Some(Node { kind: Kind::File(content), .. }) = tree.find(path.as_ref()) {
            _ = content.open().and_then(|mut file| file.read_to_end(&mut bytes));
        }
        notation::decode_text(&bytes)
    });
    let user = User::find(wanted, &passwd, &group);
    let user = user
        .ok_or_else(|| io::Error::other("its `user` is not in its /etc/passwd and /etc/group"))?;
    if User::current().ids().0 != 0 && user.ids() != User::current().ids() {
        return Err(io::Error::other("another `user` needs root"));
    }
    Ok(user)
}

/// Adds the folders that something is mounted on or written to.
fn make_room(
    tree: &mut Tree,
    program: &Program,
    volumes: &[&Volume],
) -> Result<(), startup::TreeError> {
    let node = |kind, mode| Node { kind, mode, uid: 0, gid: 0 };
    for path in SHOWN.iter().map(Path::new).filter(|path| program.sees_machine && path.exists()) {
        let link =
            fs::read_link(path).map(|to| Kind::Link(to.as_os_str().as_bytes().to_vec().into()));
        tree.insert(path, node(link.unwrap_or(Kind::Folder), 0o755))?;
    }
    for path in IN_MEMORY {
        tree.insert(&tree.resolve(path.as_ref())?, node(Kind::Folder, 0o1777))?;
    }
    if tree.find("/var/run".as_ref()).is_none() {
        tree.insert("/var/run".as_ref(), node(Kind::Link(b"/run".to_vec().into()), 0o777))?;
    }
    // `root` mounts on these two from outside, where a link would lead astray.
    for path in ["/proc", "/dev"].map(Path::new) {
        tree.remove(path);
        tree.insert(path, node(Kind::Folder, 0o755))?;
    }
    tree.insert("/dev/shm".as_ref(), node(Kind::Folder, 0o1777))?;
    for path in
        ["/etc", "/.phoenix"].map(Path::new).into_iter().chain(volumes.iter().map(|it| &*it.path))
    {
        if tree.find(path).is_none() {
            tree.insert(&tree.resolve(path)?, node(Kind::Folder, 0o755))?;
        }
    }
    Ok(())
}
