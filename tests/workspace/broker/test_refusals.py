"""What the explanation of a refused write may tell, and to whom."""

from immure import Policy
from immure.workspace.broker import refusals
from immure.workspace.grants.layout import Layout


def test_a_tenant_is_not_told_which_folders_the_host_has(tmp_path):
    (tmp_path / "data").mkdir()
    policy = Policy()

    def fixes(*, is_tenants):
        layout = Layout(policy, is_tenants=is_tenants)
        written = (f"{tmp_path}/{folder}/file" for folder in ("data", "absent"))
        return [refusals.explain("files.ungranted", path, "", layout, policy).fix for path in written]

    assert fixes(is_tenants=False)[0] == f"--write {tmp_path}/data"
    assert fixes(is_tenants=True) == [None, None]
