//! Finds the limit files that a path stands for.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

/// The file at `path`, or the limit files in that folder and below it, sorted.
///
/// Symbolic links are followed and names that start with a dot are skipped, so that each file of a
/// Kubernetes ConfigMap is found once, and not again under `..data`.
pub fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let path = entry.path();
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        if path.is_dir() {
            found.extend(files(&path)?);
        } else if is_limit_file(&path) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

/// Leaves out notes and backups. A ConfigMap's key may be any name, such as `api.example.com`.
fn is_limit_file(path: &Path) -> bool {
    const ENDINGS: [&str; 9] = [
        "~", "#", ".md", ".txt", ".bak", ".old", ".orig", ".swp", ".tmp",
    ];
    let name = path.as_os_str().as_encoded_bytes().to_ascii_lowercase();
    !ENDINGS
        .iter()
        .any(|ending| name.ends_with(ending.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder_with(names: &[&str]) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for name in names {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        folder
    }

    #[test]
    fn a_folder_gives_its_limit_files_in_order() {
        let wanted = ["a.yaml", "api.example.com", "c", "team/d.json"];
        let unwanted = ["README.md", "a.yaml~", "a.yaml.bak", ".hidden.yaml"];
        let folder = folder_with(&[wanted, unwanted].concat());

        let found = files(folder.path()).unwrap();

        assert_eq!(found, wanted.map(|name| folder.path().join(name)));
    }

    #[test]
    fn a_file_that_is_named_directly_may_have_any_name() {
        let folder = folder_with(&[".limits.conf"]);
        let path = folder.path().join(".limits.conf");

        assert_eq!(files(&path).unwrap(), [path]);
    }

    #[cfg(unix)]
    #[test]
    fn each_file_of_a_config_map_is_found_once() {
        use std::os::unix::fs::symlink;
        let folder = folder_with(&["..2027_01_01/limits.yaml"]);
        let link = folder.path().join("limits.yaml");
        symlink("..2027_01_01", folder.path().join("..data")).unwrap();
        symlink("..data/limits.yaml", &link).unwrap();

        assert_eq!(files(folder.path()).unwrap(), [link]);
    }

    #[test]
    fn a_missing_path_is_an_error() {
        let folder = folder_with(&[]);

        let error = files(&folder.path().join("absent")).unwrap_err();

        assert_eq!(error.kind(), io::ErrorKind::NotFound);
    }
}
