//! Value types of the settings that name branches and protected files.

use serde::Deserialize;

use super::BranchName;

/// The files from which the common CI systems read their jobs.
const CI_DEFINITION_PATTERNS: [&str; 27] = [
    ".github/workflows/**",
    ".github/actions/**",
    ".gitea/workflows/**",
    ".forgejo/workflows/**",
    "**/*.gitlab-ci.y*ml",
    ".gitlab/ci/**",
    ".circleci/**",
    ".buildkite/**",
    ".woodpecker/**",
    ".woodpecker.y*ml",
    ".drone.*",
    ".travis.yml",
    ".cirrus.*",
    "**/Jenkinsfile*",
    "azure-pipelines*.y*ml",
    "bitbucket-pipelines.yml",
    "cloudbuild.y*ml",
    ".teamcity/**",
    ".gitea/actions/**",
    ".forgejo/actions/**",
    "buildkite.y*ml",
    "**/*.jenkinsfile",
    ".azure-pipelines/**",
    "*appveyor.y*ml",
    "buildspec*.y*ml",
    ".semaphore/**",
    ".tekton/**",
];

/// A pattern for a path or a branch name. `*` matches within one component, and `**` matches any
/// number of components.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct GlobPattern(glob::Pattern);

impl GlobPattern {
    pub fn list_ci_definitions() -> Vec<Self> {
        CI_DEFINITION_PATTERNS
            .into_iter()
            .filter_map(|pattern| glob::Pattern::new(pattern).ok().map(Self))
            .collect()
    }

    pub fn is_match(&self, path: &str) -> bool {
        let options = glob::MatchOptions {
            require_literal_separator: true,
            ..glob::MatchOptions::new()
        };
        self.0.matches_with(path, options)
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl TryFrom<String> for GlobPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // Other tools give both forms a meaning. Here the pattern would silently match nothing.
        let has_alternatives = text.split('{').skip(1).any(|rest| {
            rest.split_once('}')
                .is_some_and(|(alternatives, _)| alternatives.contains(','))
        });
        if has_alternatives || text.starts_with('!') {
            return Err(format!(
                "{text:?} is not a valid glob: `{{a,b}}` and a leading `!` are not supported; give \
                 a separate glob for each name"
            ));
        }
        glob::Pattern::new(&text)
            .map(Self)
            .map_err(|error| format!("{text:?} is not a valid glob: {}", error.msg))
    }
}

/// The start of the name of each branch that harnessd creates.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct BranchPrefix(String);

impl BranchPrefix {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for BranchPrefix {
    fn default() -> Self {
        Self("room/".into())
    }
}

impl TryFrom<String> for BranchPrefix {
    type Error = String;

    fn try_from(prefix: String) -> Result<Self, String> {
        // With an empty prefix, the room `main` could push to the branch `main`.
        if prefix.is_empty()
            || prefix.starts_with("refs/")
            || BranchName::try_from(format!("{prefix}room")).is_err()
        {
            return Err(format!(
                "{prefix:?} is not the start of a branch name, such as `agent/`"
            ));
        }
        Ok(Self(prefix))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn glob_with_unsupported_syntax_is_rejected() {
        for (text, is_valid) in [
            ("*.{yml,yaml}", false),
            ("!docs", false),
            ("{{name}}/*", true),
        ] {
            assert_eq!(
                GlobPattern::try_from(text.to_owned()).is_ok(),
                is_valid,
                "{text}"
            );
        }
    }

    #[test]
    fn branch_prefix_with_ref_namespace_is_rejected() {
        assert!(BranchPrefix::try_from("refs/heads/".to_owned()).is_err());
    }
}
