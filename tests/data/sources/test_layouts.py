"""Directory layouts of real datasets: each is indexed correctly, or rejected with an error that states the cause."""

import json
import shutil

import pytest
from data.sources.building import format_table, get_label, get_labels_by_file, read_index, summarize_index, write_files
from data.sources.layouts import LAYOUTS

import zoo
from zoo.data.labels import get_wordnet_ids
from zoo.data.sources.directories import expand_image_paths

PETS = ["cat", "dog"]
CLASSES = "{cat,dog}/{0..2}.jpg"
REPORT_CONTENT = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@pytest.mark.parametrize("build_layout", LAYOUTS, ids=lambda build: build.__name__)
def test_common_layouts_need_no_options(tmp_path, build_layout):
    source, expected = build_layout(tmp_path)
    if "error" in expected:
        with pytest.raises(zoo.ZooError, match=expected["error"]):
            zoo.inspect(source)
    else:
        report = zoo.inspect(source)
        assert {key: report[key] for key in expected} == expected
        assert not report["unreadable"]


def get_wordnet_id(index):
    return f"n0{index % 2}"


def get_image_stem(index):
    return f"{get_label(index)}/{index // 2}"


# Each dataset's files, then (options, expected) cases. `expected` is (labels, split sizes) or an error pattern.
DATASETS = {
    "dogs_vs_cats": (
        ["train/{cat,dog}.{0..2}.jpg", "test1/{1..4}.jpg", {"sampleSubmission.csv": "id,label\n1,0\n"}],
        ({}, "--label-column prefix"),
        ({"label_column": "prefix"}, (PETS, {"train": 6})),
    ),
    "cats_and_dogs_in_a_wrapper": (
        ["dataset/{training_set,test_set}/" + CLASSES, "dataset/single_prediction/a.jpg"],
        ({}, (PETS, {"train": 6, "test": 6})),
        ({"split_column": "none"}, (PETS, {"all": 12})),
    ),
    "intel_scenes": (
        ["seg_train/seg_train/" + CLASSES, "seg_test/seg_test/" + CLASSES, "seg_pred/seg_pred/1.jpg"],
        ({}, (PETS, {"train": 6, "test": 6})),
    ),
    "tiny_imagenet": (
        [
            "tiny/train/n00/images/n00_{0..4}.JPEG",
            "tiny/train/n01/images/n01_{0..4}.JPEG",
            "tiny/val/images/val_{0..5}.JPEG",
            "tiny/test/images/test_{0..5}.JPEG",
            {
                "tiny/train/n00/n00_boxes.txt": format_table("", lambda n: f"n00_{n}.JPEG\t0\t{n}\t9\t9", range(5)),
                "tiny/val/val_annotations.txt": format_table(
                    "", lambda n: f"val_{n}.JPEG\t{get_wordnet_id(n)}\t0\t1\t9\t9"
                ),
                "tiny/wnids.txt": "n00\nn01\n",
                "tiny/words.txt": "n00\tcat, puss\nn01\tdog\n",
            },
        ],
        ({}, (["n00", "n01"], {"train": 10, "val": 6})),
    ),
    "cub_200": (
        [
            "CUB/images/" + CLASSES,
            "segmentations/{cat,dog}/{0..2}.png",
            {
                "CUB/images.txt": format_table("", lambda n: f"{n + 1} {get_image_stem(n)}.jpg"),
                "CUB/classes.txt": "1 cat\n2 dog\n",
            },
        ],
        ({}, (PETS, {"all": 6})),
    ),
    "food_101": (
        [
            "food-101/images/" + CLASSES,
            {
                "food-101/meta/train.txt": format_table("", get_image_stem, range(4)),
                "food-101/meta/test.txt": format_table("", get_image_stem, range(4, 6)),
                "food-101/meta/train.json": json.dumps({"cat": ["cat/0", "cat/1"]}),
                "food-101/meta/classes.txt": "cat\ndog\n",
            },
        ],
        ({}, (PETS, {"train": 4, "test": 2})),
    ),
    "food_11": (["{training,validation,evaluation}/" + CLASSES], ({}, (PETS, {"train": 6, "val": 6, "test": 6}))),
    "stanford_dogs": (
        ["images/Images/" + CLASSES, "annotations/Annotation/{cat,dog}/{0..2}", "train_list.mat"],
        ({}, (PETS, {"all": 6})),
    ),
    "oxford_pets": (
        [
            "images/Pet_{0..5}.jpg",
            "annotations/trimaps/Pet_{0..5}.png",
            {
                "annotations/list.txt": format_table(
                    "#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37", lambda n: f"Pet_{n} {n % 3 + 1} {n % 2 + 1} 1"
                ),
                "annotations/trainval.txt": format_table("", lambda n: f"Pet_{n} {n % 3 + 1} {n % 2 + 1} 1", range(3)),
                "annotations/test.txt": format_table("", lambda n: f"Pet_{n} {n % 3 + 1} {n % 2 + 1} 1", range(3, 6)),
            },
        ],
        ({}, "--label-column"),
        ({"label_column": 2}, (["1", "2", "3"], {"train": 3, "test": 3})),
    ),
    "ham10000": (
        [
            {f"{top}_images_part_{n // 3}/ISIC_{n}.jpg": str(n) for n in range(6) for top in ("HAM", "ham1")},
            {
                "HAM_metadata.csv": format_table(
                    "lesion_id,image_id,dx,dx_type,age,sex",
                    lambda n: f"H_{n // 2},ISIC_{n},{get_label(n)},histo,{n}0.0,male",
                ),
                "hmnist_8_8_L.csv": format_table("pixel0,pixel1,label", lambda n: f"{n},{n},1"),
            },
        ],
        ({}, (PETS, {"all": 6})),
        ({"label_column": "sex"}, (["male"], {"all": 6})),
    ),
    "aptos": (
        [
            "train_images/a{0..5}.png",
            "test_images/b{0..5}.png",
            {
                "train.csv": format_table("id_code,diagnosis", lambda n: f"a{n},{n % 3}"),
                "test.csv": format_table("id_code", lambda n: f"b{n}"),
                "sample_submission.csv": format_table("id_code,diagnosis", lambda n: f"b{n},0"),
            },
        ],
        ({}, (["0", "1", "2"], {"train": 6})),
    ),
    "cassava": (
        [
            "train_images/{0..5}.jpg",
            "test_images/9.jpg",
            "train_tfrecords/a.tfrec",
            {
                "train.csv": format_table("image_id,label", lambda n: f"{n}.jpg,{n % 2}"),
                "label_num_to_disease_map.json": '{"0": "a"}',
            },
        ],
        ({}, (["0", "1"], {"train": 6})),
    ),
    "planet": (
        [
            "train-jpg/train_{0..5}.jpg",
            "test-jpg/test_{0..5}.jpg",
            {
                "train_v2.csv/train_v2.csv": format_table(
                    "image_name,tags", lambda n: f"train_{n},{('haze', 'clear', 'clear haze', '')[n % 4]} primary"
                )
            },
        ],
        ({}, (["clear", "haze", "primary"], {"train": 6})),
    ),
    "celeba": (
        [
            "img_align/img_align/{0..5}.jpg",
            {
                "list_attr_celeba.csv": format_table(
                    "image_id,Male,Bald", lambda n: f"{n}.jpg,{n % 2 * 2 - 1},{1 if n < 3 else -1}"
                ),
                "list_bbox_celeba.csv": format_table("image_id,x_1,y_1,width,height", lambda n: f"{n}.jpg,{n},4,5,6"),
                "list_landmarks.csv": format_table("image_id,nose_x,nose_y", lambda n: f"{n}.jpg,{n},4"),
                "list_eval_partition.csv": format_table("image_id,partition", lambda n: f"{n}.jpg,{max(n - 3, 0)}"),
            },
        ],
        ({}, (["Male", "Bald"], {"train": 4, "val": 1, "test": 1})),
        ({"label_column": "Male"}, (["-1", "1"], {"train": 4, "val": 1, "test": 1})),
    ),
    "celeba_as_released": (
        [
            "Img/{0..5}.jpg",
            {
                "Anno/list_attr.txt": format_table(
                    "6\nMale Bald", lambda n: f"{n}.jpg {n % 2 * 2 - 1:2} {1 if n < 3 else -1:2}"
                ),
                "Anno/identity.txt": format_table("", lambda n: f"{n}.jpg {n // 2 + 40}"),
                "Eval/list_eval_partition.txt": format_table("", lambda n: f"{n}.jpg {max(n - 3, 0)}"),
            },
        ],
        ({}, "Pass one table's path"),
        ({"label_column": "Male,Bald"}, (["Male", "Bald"], {"train": 4, "val": 1, "test": 1})),
    ),
    "chest_xray": (
        ["chest_xray/{,chest_xray/,__MACOSX/chest_xray/}{train,val,test}/" + CLASSES],
        ({}, (PETS, {"train": 6, "val": 6, "test": 6})),
    ),
    "covid_radiography": (["Radiography/{cat,dog}/{images,masks}/{0..2}.png"], ({}, (PETS, {"all": 6}))),
    "gtsrb": (
        [
            "Train/{0,1}/a{0..2}.png",
            "Test/t{0..5}.png",
            "Meta/{0,1}.png",
            {
                "Train.csv": format_table(
                    "Width,Height,Roi.X1,ClassId,Path", lambda n: f"9,9,1,{n % 2},Train/{n % 2}/a{n // 2}.png"
                ),
                "Test.csv": format_table("Width,Height,Roi.X1,ClassId,Path", lambda n: f"9,9,1,{n % 2},Test/t{n}.png"),
                "Meta.csv": format_table("Path,ClassId,ShapeId", lambda n: f"Meta/{n}.png,{n},1", range(2)),
                "Test/GT-final_test.csv": format_table("Filename;Width;Height", lambda n: f"t{n}.ppm;9;9"),
            },
        ],
        ({}, (["0", "1"], {"train": 6, "test": 6})),
    ),
    "gtsrb_as_released": (
        [
            "Final_Training/Images/0000{0,1}/{0..2}.ppm",
            {
                f"Final_Training/Images/0000{c}/GT-0000{c}.csv": format_table(
                    "Filename;Width;ClassId", lambda n, c=c: f"{n}.ppm;9;{c}", range(3)
                )
                for c in (0, 1)
            },
        ],
        ({}, (["00000", "00001"], {"all": 6})),
    ),
    "mvtec_ad": (
        ["{bottle,cable}/{train/good,test/good,test/broken,ground_truth/broken}/{0..2}.png"],
        ({}, "more than one dataset"),
        ({"image_root": "bottle"}, "do not cover those of the test split"),
        ({"image_root": "bottle", "split_column": "none"}, (["broken", "good"], {"all": 9})),
    ),
    "imagenette": (
        [
            "{train,val}/" + CLASSES,
            {
                "noisy.csv": format_table(
                    "path,noisy_labels_0,noisy_labels_50,is_valid",
                    lambda n: (
                        f"{'train' if n < 6 else 'val'}/{get_image_stem(n % 6)}.jpg,"
                        f"{get_label(n)},{get_label(n // 2)},{n >= 6}"
                    ),
                    range(12),
                )
            },
        ],
        ({}, (PETS, {"train": 6, "val": 6})),
    ),
    "roboflow_classes": (
        [
            "{train,valid}/{0..5}.jpg",
            {
                "README.roboflow.txt": "Exported",
                "train/_classes.csv": format_table(
                    "filename, dog, Unlabeled, cat", lambda n: f"{n}.jpg, {n % 2}, {int(n == 0)}, {int(n in (2, 4))}"
                ),
                "valid/_classes.csv": format_table("filename, dog, cat", lambda n: f"{n}.jpg, {n % 2}, {1 - n % 2}"),
            },
        ],
        ({}, (["dog", "cat"], {"train": 5, "val": 6})),
    ),
    "roboflow_boxes": (
        [
            "train/{0..2}.jpg",
            {
                "train/_annotations.csv": format_table(
                    "filename,width,class,xmin", lambda n: f"{n // 2}.jpg,9,{get_label(n)},{n}"
                )
            },
        ],
        ({}, "--task multi"),
        ({"task": "multi"}, (PETS, {"train": 3})),
    ),
    "yolo": (
        ["{train,valid}/images/{0..2}.jpg", {f"train/labels/{n}.txt": "0 .5 .5 .1 .1" for n in range(3)}],
        ({}, "no class directories"),
    ),
    "coco": (
        ["{train2017,val2017}/{0..2}.jpg", {"annotations/instances_val2017.json": '{"images": []}'}],
        ({}, "No labels were found in annotations/"),
    ),
    "pascal_voc": (
        ["VOC/JPEGImages/a{0..2}.jpg", "VOC/Segmentation{Class,Object}/a{0..2}.png", "VOC/Annotations/a{0..2}.xml"],
        ({}, "no class directories"),
    ),
    "imagenet_from_kaggle": (
        [
            "ILSVRC/Data/CLS-LOC/train/n00/n00_{0..4}.JPEG",
            "ILSVRC/Data/CLS-LOC/train/n01/n01_{0..4}.JPEG",
            "ILSVRC/Data/CLS-LOC/val/v{0..5}.JPEG",
            "ILSVRC/Data/CLS-LOC/test/t{0..5}.JPEG",
            {
                "ILSVRC/ImageSets/train_cls.txt": format_table(
                    "", lambda n: f"{get_wordnet_id(n)}/{get_wordnet_id(n)}_{n // 2} {n + 1}", range(10)
                ),
                "ILSVRC/ImageSets/val.txt": format_table("", lambda n: f"v{n} {n + 1}"),
                "ILSVRC/ImageSets/test.txt": format_table("", lambda n: f"t{n} {n + 1}"),
                "LOC_train_solution.csv": format_table(
                    "ImageId,PredictionString",
                    lambda n: f"{get_wordnet_id(n)}_{n},{get_wordnet_id(n)} 1 2 3 4 ",
                    range(3),
                ),
                "LOC_val_solution.csv": format_table(
                    "ImageId,PredictionString", lambda n: f"v{n},{f'{get_wordnet_id(n)} 1 2 3 {n} ' * (n % 3 + 1)}"
                ),
                "LOC_synset_mapping.txt": "n00 cat, puss\nn01 dog\n",
            },
        ],
        ({}, (["n00", "n01"], {"train": 10, "val": 6})),
    ),
    "numeric_lists_with_class_directories": (
        [
            "train/" + CLASSES,
            "val/v{0..5}.jpg",
            {
                "train.txt": format_table("", lambda n: f"{get_image_stem(n)}.jpg {1 - n % 2}"),
                "val.txt": format_table("", lambda n: f"v{n}.jpg {1 - n % 2}"),
            },
        ],
        ({}, (PETS, {"train": 6, "val": 6})),
    ),
    "numeric_labels_without_names": (
        ["train/" + CLASSES, "val/v{0..5}.jpg", {"val.txt": format_table("", lambda n: f"v{n}.jpg {n % 2}")}],
        ({}, "Use the same class names"),
    ),
    "cifar_from_kaggle": (
        ["{train,test}/{0..5}.png", {"trainLabels.csv": format_table("id,label", lambda n: f"{n},{get_label(n)}")}],
        ({}, (PETS, {"train": 6})),
    ),
    "flowers_with_credits": (
        [
            CLASSES,
            {
                "LICENSE.txt": format_table(
                    "All are CC-BY", lambda n: f"{get_image_stem(n)}.jpg CC-BY by Someone {n % 3}"
                ),
                "info.csv": format_table("file,width,photographer", lambda n: f"{get_image_stem(n)}.jpg,9,P{n % 3}"),
            },
        ],
        ({}, (PETS, {"all": 6})),
    ),
    "plant_village": (
        ["{color,grayscale,segmented}/" + CLASSES],
        ({}, "--label-column subfolder"),
        ({"image_root": "color"}, (PETS, {"all": 6})),
    ),
    "plant_village_with_its_copy": (["PlantVillage/{,PlantVillage/}" + CLASSES], ({}, (PETS, {"all": 6}))),
    "histopathology_by_patient": (
        ["{8863,8864,8865}/{0,1}/{0..2}.png"],
        ({}, "--label-column subfolder"),
        ({"label_column": "subfolder"}, (["0", "1"], {"all": 18})),
        ({"label_column": "folder"}, (["8863", "8864", "8865"], {"all": 18})),
    ),
    "textures_in_ten_folds": (
        [
            "images/" + CLASSES,
            {
                f"labels/{split}{fold}.txt": format_table("", lambda n: f"{get_image_stem(n)}.jpg", rows)
                for split, fold, rows in (
                    ("train", 1, [0, 1, 2, 3]),
                    ("val", 1, [4, 5]),
                    ("train", 2, [2, 3, 4, 5]),
                    ("val", 2, [0, 1]),
                )
            },
        ],
        ({}, "different ways"),
        ({"split_column": "none"}, (PETS, {"all": 6})),
    ),
    "splits_inside_classes": (["{cat,dog}/{train,test}/{0..2}.jpg"], ({}, (PETS, {"train": 6, "test": 6}))),
    "class_names_with_split_words": (
        ["{bullet_train,test_tube}/{0..2}.jpg"],
        ({}, (["bullet_train", "test_tube"], {"all": 6})),
    ),
    "class_names_with_generic_words": (
        ["{mask,no_mask,unknown,photos}/{0..2}.jpg"],
        ({}, (["mask", "no_mask", "photos", "unknown"], {"all": 12})),
    ),
    "batches_without_a_table": (["batch_{1,2}/{0..2}.jpg", "labels.xlsx"], ({}, "labels.xlsx")),
    "images_and_masks": (["{images,masks}/{0..2}.png"], ({}, "no class directories")),
    "ambiguous_table": (
        [CLASSES, {"extras.csv": format_table("file,w,weather", lambda n: f"{get_image_stem(n)}.jpg,9,{'ab'[n < 3]}")}],
        ({}, "--label-column weather"),
        ({"label_column": "weather"}, (["a", "b"], {"all": 6})),
        ({"label_column": "folder"}, (PETS, {"all": 6})),
    ),
    "partial_label_table": ([CLASSES, {"fixes.csv": "path,label\ncat/0.jpg,dog\n"}], ({}, "lists only 1 of the 6")),
    "placeholder_test_labels": (
        [
            "images/{0..9}.jpg",
            {
                "train.csv": format_table("id,label", lambda n: f"{n},{n % 2}"),
                "test.csv": format_table("id,label", lambda n: f"{n},0", range(6, 10)),
            },
        ],
        ({}, (["0", "1"], {"train": 6})),
    ),
    "utf16_table": (
        ["{north,south}/{0..2}.jpg", {"a.csv": "path,label\nnorth/0.jpg,cat\n".encode("utf-16")}],
        ({}, "UTF-8"),
    ),
    "numeric_directories": (
        ["{20,35}/{0..2}.jpg"],
        ({"task": "regression"}, (["folder"], {"all": 6})),
        ({"task": "multi"}, (["20", "35"], {"all": 6})),
        ({"path_column": "file"}, "Omit --path-column"),
    ),
    "classes_with_unlabeled_directories": ([CLASSES, "{test,unsorted}/1.jpg"], ({}, (PETS, {"all": 6}))),
    "placeholder_test_class": (["train/" + CLASSES, "test/0/1.jpg"], ({}, (PETS, {"train": 6}))),
    "classes_by_year": (["{cat,dog}/{2020,2021}/1.jpg"], ({}, (PETS, {"all": 4}))),
    "dataset_with_sibling_plot": (["pets/" + CLASSES, "results/1.png"], ({}, "looks like a dataset")),
    "dataset_with_sibling_test_images": (
        ["Pets/Pets/{train,valid}/" + CLASSES, "test/test/1.jpg"],
        ({}, (PETS, {"train": 6, "val": 6})),
    ),
    "classes_by_initial": (["{c/{cat,cow},d/{dog,duck}}/1.jpg"], ({}, "--label-column subfolder")),
    "one_flat_folder": (["pets/{cat,dog}.{0..2}.jpg"], ({}, "--label-column prefix")),
    "ids_without_leading_zeros": (
        ["{north,south}/00{0..2}.png", {"labels.csv": format_table("id,label", lambda n: f"{n},{get_label(n)}")}],
        ({}, "matches none of the images"),
    ),
    "isic": (
        [
            "Training_Input/I_{0..5}.jpg",
            {
                "Training_GroundTruth.csv": format_table("image,NV,MEL", lambda n: f"I_{n},{n % 2:e},{1 - n % 2}.0"),
                "Training_Metadata.csv": format_table("image,site,sex", lambda n: f"I_{n},arm,male"),
            },
        ],
        ({}, (["NV", "MEL"], {"train": 6})),
    ),
    "missing_boolean_cell": (
        ["{0..5}.jpg", {"a.csv": format_table("path,cat,dog", lambda n: f"{n}.jpg,{n % 2},{'' if n == 3 else 1}")}],
        ({}, "line 5: dog is ''"),
    ),
    "shards_with_sibling_image": (["train-000{0,1}.tar", "figs/1.png"], ({}, "only one class directory")),
    "table_with_different_suffixes": (
        ["{north,south}/a.png", {"a.csv": "file,label\na.jpg,cat\n"}],
        ({}, "matches none of the images"),
    ),
    "unsupported_image_format": (["{cat,dog}/{0..2}.dcm"], ({}, r"\.dcm files")),
}


@pytest.mark.parametrize("is_zipped", [False, True], ids=["directory", "zip"])
@pytest.mark.parametrize("name", DATASETS)
def test_public_dataset_layouts(tmp_path, name, is_zipped):
    files, *cases = DATASETS[name]
    source = write_files(tmp_path / "download", *files)
    source = shutil.make_archive(source, "zip", source) if is_zipped else source
    for options, expected in cases:
        if isinstance(expected, str):
            with pytest.raises(zoo.ZooError, match=expected):
                read_index(source, **options)
        else:
            assert summarize_index(read_index(source, **options)) == expected


def test_numeric_labels_map_to_class_directory_names(tmp_path):
    labels = get_labels_by_file(read_index(write_files(tmp_path, *DATASETS["numeric_lists_with_class_directories"][0])))
    assert [labels[f"val/v{n}.jpg"] for n in (0, 1)] == [("val", "cat"), ("val", "dog")]


def test_missing_id_is_not_resolved_in_another_split(tmp_path):
    write_files(tmp_path, *DATASETS["cifar_from_kaggle"][0])
    (tmp_path / "train/5.png").unlink()
    for source in (tmp_path, tmp_path / "trainLabels.csv"):
        assert list(get_labels_by_file(read_index(source))) == [f"train/{n}.png" for n in range(5)]


def test_ids_resolve_to_images_and_not_masks(tmp_path):
    write_files(tmp_path, *DATASETS["oxford_pets"][0])
    labels = get_labels_by_file(read_index(tmp_path / "annotations/list.txt", label_column="3"))
    assert labels == {f"images/Pet_{n}.jpg": ("train" if n < 3 else "test", str(n % 2 + 1)) for n in range(6)}


def test_imagenet_validation_indices_map_to_wordnet_ids(tmp_path):
    text = format_table("", lambda n: f"ILSVRC2012_val_{n}.JPEG {999 - n}", range(1000))
    write_files(tmp_path, "val/ILSVRC2012_val_{0..999}.JPEG", {"val.txt": text})
    for source in (tmp_path, tmp_path / "val.txt"):
        index = read_index(source)
        assert index.labels == list(get_wordnet_ids())
        assert get_labels_by_file(index)["val/ILSVRC2012_val_999.JPEG"][1] == "n01440764"


def test_table_consistent_with_directories_keeps_the_index(tmp_path):
    write_files(tmp_path, "{a,a-b}/{1.jpg,1/2.jpg,10.jpg}")
    before = read_index(tmp_path).splits
    assert [sample.name for sample in before["all"]][:4] == ["a/1/2.jpg", "a/1.jpg", "a/10.jpg", "a-b/1/2.jpg"]
    write_files(tmp_path, {"labels.csv": "path,label\na-b/1.jpg,a-b\na/1.jpg,a\n"})
    assert read_index(tmp_path).splits == before


def test_generated_outputs_are_not_indexed(tmp_path):
    outputs = {
        "predictions.csv": format_table("path,label,probability", lambda n: f"{get_image_stem(n)}.jpg,cat,0.9"),
        "run/logs/version_0/metrics.csv": format_table("epoch,step,loss", lambda n: f"{n},{n},0.5"),
        "explained/index.html": REPORT_CONTENT,
    }
    root = write_files(tmp_path / "data", CLASSES, "explained/cam-0.png", outputs)
    for source in (root, shutil.make_archive(root, "zip", root)):
        assert summarize_index(read_index(source)) == (PETS, {"all": 6})
    assert len(list(expand_image_paths([root]))) == len(list(expand_image_paths([f"{root}/**/*"]))) == 6
    with pytest.raises(zoo.ZooError, match="a model's output"):
        read_index(root / "predictions.csv")


def test_symlink_to_an_ancestor_is_not_followed(tmp_path):
    write_files(tmp_path, "data/" + CLASSES, "other/1.jpg")
    (tmp_path / "data/cat/up").symlink_to(tmp_path)
    assert summarize_index(read_index(tmp_path / "data")) == (PETS, {"all": 6})
