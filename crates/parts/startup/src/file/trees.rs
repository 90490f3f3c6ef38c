//! The host's half of the file: gathers the files that are measured. It reads no secret.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use notation::{ConfigError, Spanned};

use super::{Description, MemberTable, listed};
use crate::archive::{Listing, Root};
use crate::{Name, SEARCH_PATH, Tree, TreeError};

/// Reads an OCI image for a member.
type Unpack<'a> = &'a dyn Fn(&Path, &Name) -> Result<Root, String>;

/// Where files beside `conclave.toml` appear.
const OWN_FOLDER: &str = "/app";
/// With these, users, names and libraries are found as they are outside.
const BASICS: [&str; 3] = ["/etc/passwd", "/etc/group", "/etc/ld.so.cache"];

impl Description {
    /// `library` finds libphoenix, for members that have `keys`. Nothing in `state` is gathered.
    pub fn listing(
        &self,
        unpack: Unpack<'_>,
        library: &dyn Fn() -> Result<PathBuf, String>,
        state: &Path,
    ) -> Result<Listing, ConfigError> {
        let (mut listing, private) = (Listing::default(), self.private_files(state));
        for member in &self.members {
            let mut root = self.root_of(member, unpack, &private)?;
            if let Some(keys) = &member.keys {
                let added = library().and_then(|library| {
                    let is_whole = member.root.is_some() || member.image.is_some();
                    let added = root.tree.add_as(&library, Listing::LIBRARY.as_ref(), !is_whole);
                    added.map_err(|error| error.to_string())
                });
                added.map_err(|cause| self.file.error(keys.span(), cause))?;
            }
            root.program = self.add_program(member, &mut root)?.into();
            listing.members.insert(member.name.get_ref().clone(), root);
        }
        for volume in self.volumes.iter().filter(|volume| volume.protection.is_measured()) {
            let mut tree = Tree::default().leaving_out(&private);
            if let Some(from) = &volume.from {
                self.add_folder(from, |folder| tree.add_as(folder, "/".as_ref(), false))?;
            }
            listing.volumes.insert(volume.name.get_ref().clone(), tree);
        }
        Ok(listing)
    }

    /// Programs, hosts and registries can read what is measured. The host's copy may lack these files.
    fn private_files(&self, state: &Path) -> Vec<PathBuf> {
        let mut paths: Vec<&PathBuf> = Vec::new();
        for member in &self.members {
            paths.extend(listed(&member.secrets).iter().map(|secret| &secret.0.file));
            paths.extend(listed(&member.keys));
            let exposed = listed(&member.expose).iter().map(|it| (&it.key, &it.cert));
            let dialled = listed(&member.connect).iter().map(|it| (&it.0.key, &it.0.cert));
            for (key, cert) in exposed.chain(dialled) {
                paths.extend(key.as_ref().or(cert.as_ref()).into_iter().flat_map(|it| it.iter()));
            }
        }
        let named = paths.into_iter().map(|path| self.file.resolve(path));
        named.chain([self.file.path().into(), state.into()]).collect()
    }

    fn root_of(
        &self,
        member: &MemberTable,
        unpack: Unpack<'_>,
        private: &[PathBuf],
    ) -> Result<Root, ConfigError> {
        let mut root = match (&member.root, &member.image) {
            (Some(root), _) => {
                let mut tree = Tree::default().leaving_out(private);
                self.add_folder(root, |folder| tree.add_root(folder))?;
                Root { tree, ..Root::default() }
            }
            (_, Some(image)) => unpack(&self.file.resolve(image.get_ref()), member.name.get_ref())
                .map_err(|cause| self.file.error(image.span(), cause))?,
            (None, None) => {
                let mut tree = Tree::default();
                let mut present = BASICS.iter().map(Path::new).filter(|path| path.exists());
                let added = present.try_for_each(|path| tree.add(path));
                added.map_err(|error| self.file.error(member.name.span(), error))?;
                Root { tree, ..Root::default() }
            }
        };
        root.tree = root.tree.leaving_out(private);
        if let Some(files) = &member.files {
            let is_whole = member.root.is_some() || member.image.is_some();
            for path in listed(&member.files) {
                let added = self.add_file(&mut root.tree, path, !is_whole);
                added.map_err(|error| self.file.error(files.span(), error))?;
            }
        }
        Ok(root)
    }

    fn add_folder(
        &self,
        path: &Spanned<PathBuf>,
        add: impl FnOnce(&Path) -> Result<(), TreeError>,
    ) -> Result<(), ConfigError> {
        let folder = self.file.resolve(path.get_ref());
        let opened = std::fs::read_dir(&folder);
        let added = opened.map_err(|error| TreeError::Unreadable(folder.clone(), error));
        added.and_then(|_| add(&folder)).map_err(|error| self.file.error(path.span(), error))
    }

    /// Returns where it is in the tree.
    fn add_file(
        &self,
        tree: &mut Tree,
        path: &Path,
        with_libraries: bool,
    ) -> Result<PathBuf, TreeError> {
        if path.is_absolute() && with_libraries {
            return tree.add(path).map(|()| path.to_owned());
        }
        let names = path.components().filter(|part| matches!(part, Component::Normal(_)));
        let top = Path::new(if path.is_absolute() { "/" } else { OWN_FOLDER });
        let inside = top.join(names.collect::<PathBuf>());
        tree.add_as(&self.file.resolve(path), &inside, with_libraries).map(|()| inside)
    }

    fn add_program(
        &self,
        member: &MemberTable,
        Root { tree, env, .. }: &mut Root,
    ) -> Result<PathBuf, ConfigError> {
        let word = &member.command.get_ref()[0];
        let refuse = |cause: String| self.file.error(member.command.span(), cause);
        let named = member.env.iter().find(|(name, _)| name.get_ref() == "PATH");
        let search =
            named.map(|(_, value)| value).or(env.get("PATH")).map_or(SEARCH_PATH, String::as_str);
        let places = |search: &OsStr| -> Vec<PathBuf> {
            let folders = std::env::split_paths(search).filter(|folder| folder.is_absolute());
            folders.map(|folder| folder.join(word)).collect()
        };
        if member.root.is_some() || member.image.is_some() {
            let at = |top: &str| Path::new(top).join(word);
            let mut places = if word.contains('/') {
                vec![at(OWN_FOLDER), at("/")]
            } else {
                places(search.as_ref())
            };
            places.retain(|place| tree.is_program(place));
            let missing = || refuse(format!("the member's root has no program {word}"));
            return places.into_iter().next().ok_or_else(missing);
        }
        let program = if word.contains('/') {
            PathBuf::from(word)
        } else {
            let ours = std::env::var_os("PATH").unwrap_or_default();
            let mut all = places(search.as_ref()).into_iter().chain(places(&ours));
            let missing = || refuse(format!("{word} is not installed, or is not on PATH"));
            all.find(|place| place.is_file()).ok_or_else(missing)?
        };
        let inside = self.add_file(tree, &program, true).map_err(|e| refuse(e.to_string()))?;
        if tree.is_program(&inside) {
            Ok(inside)
        } else {
            Err(refuse(format!("{word} is not executable")))
        }
    }
}
