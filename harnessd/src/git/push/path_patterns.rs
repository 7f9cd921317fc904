//! Decides whether `--protect` covers a path. No I/O.

use glob::{MatchOptions, Pattern};

use crate::settings::GlobPattern;

/// Letter case is ignored, because a CI runner's file system may ignore letter case.
pub(super) struct ProtectedPathMatcher {
    patterns: Vec<Pattern>,
    /// Patterns for the directories on the way to a protected file.
    parent_patterns: Vec<Pattern>,
}

impl ProtectedPathMatcher {
    pub fn new(patterns: &[GlobPattern]) -> Self {
        let mut matcher = Self {
            patterns: Vec::new(),
            parent_patterns: Vec::new(),
        };
        for pattern in patterns {
            matcher.add_pattern(pattern.as_str());
        }
        matcher
    }

    fn add_pattern(&mut self, pattern: &str) {
        let pattern = pattern.trim_start_matches("./").trim_matches('/');
        let pattern = pattern.to_lowercase();
        let parents = list_parent_paths(&pattern).filter(|parent| !parent.ends_with("**"));
        self.parent_patterns
            .extend(parents.filter_map(|parent| Pattern::new(parent).ok()));
        self.patterns.extend(Pattern::new(&pattern));
    }

    /// Also protects `target`, which is the content of the symlink at `path`.
    pub fn add_symlink_target(&mut self, path: &str, target: &str) {
        let mut components: Vec<_> = path.split('/').collect();
        components.pop();
        for component in target.split('/') {
            match component {
                "" | "." => {}
                ".." => drop(components.pop()),
                name => components.push(name),
            }
        }
        match components.is_empty() {
            true => self.add_pattern("**"),
            false => self.add_pattern(&Pattern::escape(&components.join("/"))),
        }
    }

    /// A pattern that matches a directory covers the files in that directory. `is_link` is whether
    /// `path` is a symlink or a submodule, which can supply the files of a whole directory.
    pub fn is_protected(&self, path: &str, is_link: bool) -> bool {
        let options = MatchOptions {
            require_literal_separator: true,
            ..MatchOptions::new()
        };
        let matches_any = |patterns: &[Pattern], path: &str| {
            patterns.iter().any(|glob| glob.matches_with(path, options))
        };
        let path = path.to_lowercase();
        let mut paths = list_parent_paths(&path).chain([path.as_str()]);
        paths.any(|path| matches_any(&self.patterns, path))
            || is_link && matches_any(&self.parent_patterns, &path)
    }
}

fn list_parent_paths(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(index, _)| &path[..index])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_patterns_cover_case_variants_and_parent_links() {
        let matcher = ProtectedPathMatcher::new(&GlobPattern::list_ci_definitions());
        for (path, is_link, expected) in [
            (".github/workflows/a/b.yml", false, true),
            (".GitHub/Workflows/b.yml", false, true),
            ("service/Jenkinsfile", false, true),
            (".github", true, true),
            (".github/workflows", true, true),
            (".github/CODEOWNERS", false, false),
            ("vendor/library", true, false),
        ] {
            assert_eq!(matcher.is_protected(path, is_link), expected, "{path}");
        }
    }

    #[test]
    fn symlink_target_is_protected_literally() {
        let mut matcher = ProtectedPathMatcher::new(&[]);
        matcher.add_symlink_target(".github/workflows", "../ci/[jobs]/");
        assert!(matcher.is_protected("ci/[jobs]/test.yml", false));
        assert!(matcher.is_protected("ci", true));
        assert!(!matcher.is_protected("ci/j/test.yml", false));
    }
}
